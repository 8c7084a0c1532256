/* A communicator as the program uses it: its set-up, its handle and its waits. */
#include <rankwire/nccl.h>
#include <sched.h>

#include "agent/extension.h"
#include "common/base/memory.h"
#include "common/runtime/grpc_lifetime.h"
#include "gpu/result_lease.h"
#include "gpu/unique_ids.h"

static const double result_seconds = 2;
static const rw_time spin_time = 200 * RW_MICROSECOND;
static const rw_time max_pause = RW_MILLISECOND;

struct rw_comm {
  rw_setup setup; /* the latest that began */
  bool whole_job;
  int ordinal;
  rw_device device;
  rw_health *health;
  rw_watchdog *watchdog; /* both are NULL after a set-up that failed */
  rw_error failure;      /* why it did */
};

static rw_status open_watchdog(rw_comm *comm, rw_error *error) {
  rw_runtime *runtime = comm->setup.runtime;
  const rw_nccl *nccl = NULL;
  const char *blocking = getenv("NCCL_COMM_BLOCKING");
  if (blocking != NULL && strtol(blocking, NULL, 0) == 1) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "NCCL_COMM_BLOCKING=1 would let NCCL's calls hang on a dead rank: unset it");
  }
  rw_nccl_use_interface(runtime->settings.ifname);
  RW_TRY(rw_nccl_load(&nccl, error));
  RW_TRY(rw_nccl_check_version(nccl, error));
  if (comm->ordinal == RW_DEFAULT_DEVICE) {
    RW_TRY(rw_cuda_default_device(comm->setup.agent, &comm->ordinal, error));
  }
  RW_TRY(rw_device_open(comm->ordinal, &comm->device, error));
  comm->watchdog = rw_watchdog_create(nccl, &comm->device, runtime);
  comm->health = rw_health_open(&comm->setup, comm->watchdog);
  return RW_OK;
}

static void close_watchdog(rw_comm *comm) {
  if (comm->watchdog != NULL) {
    if (rw_watchdog_is_holder(comm->watchdog)) {
      rw_watchdog_release(comm->watchdog);
    }
    rw_health_close(comm->health);
    comm->health = NULL;
    comm->watchdog = NULL;
  }
}

/* NCCL cannot say which member is missing, so it is started only when all have arrived. */
static rw_status initialize(rw_comm *comm, bool *nccl_started, rw_error *error) {
  rw_setup *setup = &comm->setup;
  setup->count = 1;
  RW_TRY(open_watchdog(comm, error));
  if (setup->me == setup->root) {
    RW_TRY(rw_setup_offer_nccl_ids(setup, NULL, error));
  }
  rw_buffer *ids = NULL;
  RW_TRY(rw_setup_step(setup, rankwire_v1_RingRequest_ARRIVE, &ids, error));
  *nccl_started = true;
  rw_bytes id = rw_buffer_segment(ids, 0);
  rw_status status = id.size == sizeof(ncclUniqueId)
                         ? rw_watchdog_start(comm->watchdog, id.data, setup->size, setup->me,
                                             setup->deadline, error)
                         : rw_fail(error, RW_INTERNAL, "the root sent an id of %zu bytes", id.size);
  rw_buffer_unref(ids);
  RW_TRY(status);
  return rw_setup_step(setup, rankwire_v1_RingRequest_READY, NULL, error);
}

/* Fails the set-up for the other members too. After a timeout, the root says who was missing. */
static void give_up(rw_setup *setup, rw_error *failure) {
  rw_buffer *result = NULL;
  if (failure->code == RW_WORKER_LOST || failure->code == RW_ABORTED) {
    return;
  }
  rw_future *future = rw_setup_report(setup, failure);
  if (future != NULL && rw_future_wait(future, result_seconds) &&
      rw_future_result(future, &result, NULL) == RW_OK) {
    bool withdrawn = false;
    (void)!rw_ring_result_read(result, NULL, &withdrawn,
                               failure->code == RW_DEADLINE_EXCEEDED ? failure : NULL);
    setup->concluded = !withdrawn;
  }
  rw_buffer_unref(result);
  rw_future_release(future);
}

static rw_status set_up(rw_comm *comm, rw_error *error) {
  bool nccl_started = false;
  rw_status status = initialize(comm, &nccl_started, &comm->failure);
  if (status == RW_OK) {
    rw_health_set_ready(comm->health);
    return rw_setup_end(&comm->setup, RW_OK, error);
  }
  give_up(&comm->setup, &comm->failure);
  if (nccl_started && comm->failure.code == RW_DEADLINE_EXCEEDED) {
    rw_error_append(&comm->failure, "; run with NCCL_DEBUG=INFO");
  }
  if (comm->watchdog != NULL) {
    rw_watchdog_break(comm->watchdog, &comm->failure, false);
  }
  close_watchdog(comm);
  rw_setup_end(&comm->setup, comm->failure.code, &comm->failure);
  return rw_fail_with(error, &comm->failure);
}

rw_status rw_comm_create(rw_agent *agent, rw_ring ring, int device, double timeout, rw_comm **comm,
                         rw_error *error) {
  rw_setup setup;
  RW_TRY(rw_setup_begin(&setup, agent, ring, rankwire_v1_Ring_COMMUNICATOR, timeout, error));
  rw_comm *created = RW_NEW(rw_comm);
  *created = (rw_comm){.setup = setup, .whole_job = ring.ranks == NULL, .ordinal = device};
  rw_status status = set_up(created, error);
  if (status != RW_OK) {
    rw_comm_destroy(created);
    return status;
  }
  *comm = created;
  return RW_OK;
}

/* The ring's members by their current ranks, which go into `ranks`. */
static rw_ring current_ring(const rw_comm *comm, rw_rank *ranks) {
  const rw_setup *old = &comm->setup;
  rw_ring ring = rw_ring_of(rankwire_v1_Ring_id(old->ring), comm->whole_job ? NULL : ranks, 0);
  for (int32_t place = 0; place < old->size; place++) {
    rw_worker_info now;
    if (rw_worker_table_by_name(rw_agent_workers(old->agent), old->members[place].name, &now,
                                NULL) == RW_OK &&
        now.rank != RW_NO_RANK) {
      ranks[ring.size++] = now.rank;
      /* A newcomer that names no root takes the first member. */
      ring.root = place == old->root && place > 0 ? now.rank : ring.root;
    }
  }
  return ring;
}

rw_status rw_comm_renew(rw_comm *comm, double timeout, rw_error *error) {
  RW_TRY(rw_check_not_forked(error));
  rw_rank *ranks = gpr_zalloc((size_t)comm->setup.size * sizeof *ranks);
  rw_setup next;
  close_watchdog(comm);
  rw_status status = rw_setup_begin(&next, comm->setup.agent, current_ring(comm, ranks),
                                    rankwire_v1_Ring_COMMUNICATOR, timeout, &comm->failure);
  free(ranks);
  if (status != RW_OK) {
    return rw_fail_with(error, &comm->failure);
  }
  rw_setup_free(&comm->setup);
  comm->setup = next;
  return set_up(comm, error);
}

void rw_comm_destroy(rw_comm *comm) {
  if (comm != NULL && !rw_is_forked_child()) {
    close_watchdog(comm);
    rw_setup_free(&comm->setup);
    free(comm);
  }
}

int rw_comm_rank(const rw_comm *comm) { return comm->setup.me; }

int rw_comm_size(const rw_comm *comm) { return comm->setup.size; }

int rw_comm_device(const rw_comm *comm) { return comm->ordinal; }

static rw_status check_open(const rw_comm *comm, rw_error *error) {
  RW_TRY(rw_check_not_forked(error));
  return comm->watchdog == NULL ? rw_fail_with(error, &comm->failure) : RW_OK;
}

static rw_status name_ring(const rw_comm *comm, rw_status status, rw_error *error) {
  if (status != RW_OK && error != NULL) {
    rw_error_prefix(error, "ring %d", rankwire_v1_Ring_id(comm->setup.ring));
  }
  return status;
}

rw_status rw_comm_acquire(rw_comm *comm, struct ncclComm **handle, rw_error *error) {
  RW_TRY(check_open(comm, error));
  return name_ring(comm, rw_watchdog_acquire(comm->watchdog, handle, error), error);
}

typedef struct progress {
  CUstream stream;
  rw_time finished_at; /* when the work was seen to have finished; 0 until then */
} progress;

/* Neither NCCL nor a stream can be waited for with a limit, so they are polled. `is_busy` may
 * break the communicator. */
static rw_status poll(rw_comm *comm, bool (*is_busy)(rw_comm *, progress *), progress *work,
                      double timeout, rw_error *error) {
  rw_runtime *runtime = comm->setup.runtime;
  rw_time span = runtime->settings.call_timeout;
  RW_TRY(rw_timeout_resolve(timeout, &span, error));
  rw_time start = rw_now();
  rw_time deadline = rw_after(span);
  rw_wait wait = {rankwire_v1_Wait_ANYONE, .operation = "NCCL", .deadline = deadline};
  while (rw_watchdog_check(comm->watchdog, NULL) == RW_OK && is_busy(comm, work)) {
    rw_wait_begin(runtime->activity, &wait);
    rw_time waited = rw_now() - start;
    if (rw_overdue(deadline)) {
      const char *why = work->finished_at == 0
                            ? "every member must make the same NCCL calls in the same order"
                            : "the other members had not confirmed that its results are good";
      rw_error cause = rw_error_of(RW_DEADLINE_EXCEEDED,
                                   "an operation was given up after %.3g s: %s", rw_seconds(waited),
                                   rw_interrupted() ? "the wait for it was interrupted" : why);
      rw_watchdog_break(comm->watchdog, &cause, true);
    } else if (waited < spin_time) {
      sched_yield();
    } else {
      rw_pool_sleep(runtime->pool, rw_after(RW_MIN(waited / 8, max_pause)));
    }
  }
  rw_wait_end(runtime->activity, &wait);
  return name_ring(comm, rw_watchdog_check(comm->watchdog, error), error);
}

static bool is_enqueueing(rw_comm *comm, progress *work RW_UNUSED) {
  return rw_watchdog_is_in_progress(comm->watchdog);
}

rw_status rw_comm_release(rw_comm *comm, double timeout, rw_error *error) {
  RW_TRY(check_open(comm, error));
  if (!rw_watchdog_is_holder(comm->watchdog)) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "this thread does not hold the communicator's handle: acquire it first");
  }
  rw_status status = poll(comm, is_enqueueing, &(progress){0}, timeout, error);
  rw_watchdog_release(comm->watchdog);
  return status;
}

static bool is_running(rw_comm *comm, CUstream stream) {
  const rw_driver *driver = comm->device.driver;
  CUresult result = driver->cuStreamQuery(stream);
  rw_error cause;
  if (result != CUDA_ERROR_NOT_READY &&
      rw_driver_check(driver, result, "on the stream", &cause) != RW_OK) {
    rw_watchdog_break(comm->watchdog, &cause, true);
  }
  return result == CUDA_ERROR_NOT_READY;
}

/* The lease is renewed while the stream runs, so that it is usually there at the end. */
static bool is_unconfirmed(rw_comm *comm, progress *work) {
  if (work->finished_at == 0 && !is_running(comm, work->stream)) {
    work->finished_at = rw_now();
  }
  rw_health_renew_lease(comm->health);
  return work->finished_at == 0 || !rw_health_lease_covers(comm->health, work->finished_at);
}

static rw_status confirm(rw_comm *comm, progress work, double timeout, rw_error *error) {
  rw_time start = rw_now();
  RW_TRY(poll(comm, is_unconfirmed, &work, timeout, error));
  rw_watchdog_record_wait(comm->watchdog, start);
  return RW_OK;
}

rw_status rw_comm_check(rw_comm *comm, rw_error *error) {
  RW_TRY(check_open(comm, error));
  return confirm(comm, (progress){.finished_at = rw_now()}, RW_DEFAULT_TIMEOUT, error);
}

rw_status rw_comm_wait(rw_comm *comm, struct CUstream_st *stream, double timeout, rw_error *error) {
  RW_TRY(check_open(comm, error));
  if (rw_watchdog_is_holder(comm->watchdog)) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "release the communicator's handle before waiting: until then its work may not "
                   "be on the stream");
  }
  RW_TRY(rw_device_enter(&comm->device, error));
  rw_status status = confirm(comm, (progress){.stream = stream}, timeout, error);
  rw_device_leave(&comm->device);
  return status;
}
