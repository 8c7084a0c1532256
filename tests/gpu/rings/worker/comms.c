/* The scripted worker's commands that use communicators and device memory, on the test doubles. It
 * keeps no context current, so the library must bring its own. */
#include <nccl.h>
#include <string.h>

#include "tests/doubles/doubles.h"
#include "tests/gpu/rings/worker/words.h"

enum { RINGS = 4, FLOATS = 20000, BYTES = FLOATS * sizeof(float) };

typedef struct slot {
  rw_comm *comm;
  CUstream stream;
  CUdeviceptr input;
  CUdeviceptr output;
} slot;

static slot slots[RINGS]; /* by the ring's id */

static slot *take_slot(void) { return &slots[worker_number()]; }

static float *floats(CUdeviceptr memory) { return cuda_double_memory(memory, BYTES); }

static void prepare(slot *made, int device) {
  CUcontext context = NULL;
  double_require(cuda_double_current_device() == -1, "the library leaves no context current");
  double_require(cuInit(0) == CUDA_SUCCESS &&
                     cuDevicePrimaryCtxRetain(&context, device) == CUDA_SUCCESS &&
                     cuCtxPushCurrent(context) == CUDA_SUCCESS &&
                     cuStreamCreate(&made->stream, 0) == CUDA_SUCCESS &&
                     cuMemAlloc(&made->input, BYTES) == CUDA_SUCCESS &&
                     cuMemAlloc(&made->output, BYTES) == CUDA_SUCCESS &&
                     cuCtxPopCurrent(&context) == CUDA_SUCCESS,
                 "the worker gets its memory");
}

static void describe(const rw_comm *comm) {
  worker_answer("%d of %d on %d", rw_comm_rank(comm), rw_comm_size(comm), rw_comm_device(comm));
}

static rw_status create(rw_error *error) {
  rw_ring ring = worker_ring();
  slot *made = &slots[ring.id];
  int device = (int)worker_number();
  rw_status status =
      rw_comm_create(worker_agent, ring, device, worker_seconds(), &made->comm, error);
  if (status == RW_OK) {
    prepare(made, rw_comm_device(made->comm));
    describe(made->comm);
  }
  return status;
}

static rw_status renew(rw_error *error) {
  rw_comm *comm = take_slot()->comm;
  rw_status status = rw_comm_renew(comm, worker_seconds(), error);
  describe(comm);
  return status;
}

static rw_status destroy(rw_error *error) {
  (void)error;
  slot *used = take_slot();
  rw_comm_destroy(used->comm);
  cuStreamDestroy(used->stream);
  *used = (slot){0};
  return RW_OK;
}

static rw_status check(rw_error *error) { return rw_comm_check(take_slot()->comm, error); }

static rw_status hold(rw_error *error) {
  ncclComm_t handle = NULL;
  return rw_comm_acquire(take_slot()->comm, &handle, error);
}

static rw_status give_back(rw_error *error) {
  return rw_comm_release(take_slot()->comm, RW_DEFAULT_TIMEOUT, error);
}

typedef ncclResult_t (*operation)(const slot *used, ncclComm_t handle);

// NOLINTBEGIN(performance-no-int-to-ptr): the driver's addresses are integers.
static ncclResult_t all_reduce(const slot *used, ncclComm_t handle) {
  return ncclAllReduce((void *)used->input, (void *)used->output, FLOATS, ncclFloat, ncclSum,
                       handle, used->stream);
}

static ncclResult_t send_to_peer(const slot *used, ncclComm_t handle) {
  return ncclSend((void *)used->input, FLOATS, ncclFloat, (int)worker_number(), handle,
                  used->stream);
}

static ncclResult_t receive_from_peer(const slot *used, ncclComm_t handle) {
  return ncclRecv((void *)used->output, FLOATS, ncclFloat, (int)worker_number(), handle,
                  used->stream);
}
// NOLINTEND(performance-no-int-to-ptr)

/* Element i of the input is `value` times (i % 7 + 1). */
static rw_status launch_on(const slot *used, operation start, bool release, rw_error *error) {
  float value = (float)worker_number();
  ncclComm_t handle = NULL;
  if (rw_comm_acquire(used->comm, &handle, error) != RW_OK) {
    return error->code;
  }
  float *input = floats(used->input);
  for (int i = 0; i < FLOATS; i++) {
    input[i] = value * (float)((i % 7) + 1);
  }
  ncclResult_t result = start(used, handle);
  rw_status status = release ? rw_comm_release(used->comm, worker_seconds(), error) : RW_OK;
  return status != RW_OK || result == ncclInProgress
             ? status
             : worker_fail(error, "NCCL gave %d", (int)result);
}

static rw_status tell_sum(const slot *used, rw_error *error) {
  const float *output = floats(used->output);
  for (int i = 0; i < FLOATS; i++) {
    if (output[i] != output[0] * (float)((i % 7) + 1)) {
      return worker_fail(error, "element %d is wrong", i);
    }
  }
  worker_answer("%g", output[0]);
  return RW_OK;
}

static rw_status await_on(const slot *used, rw_error *error) {
  rw_status status = rw_comm_wait(used->comm, used->stream, worker_seconds(), error);
  return status != RW_OK ? status : tell_sum(used, error);
}

static rw_status launch(rw_error *error) { return launch_on(take_slot(), all_reduce, true, error); }
static rw_status launch_and_hold(rw_error *error) {
  return launch_on(take_slot(), all_reduce, false, error);
}
static rw_status await(rw_error *error) { return await_on(take_slot(), error); }

static rw_status perform(operation start, rw_error *error) {
  const slot *used = take_slot();
  rw_status status = launch_on(used, start, true, error);
  return status != RW_OK ? status : await_on(used, error);
}

static rw_status reduce(rw_error *error) { return perform(all_reduce, error); }
static rw_status transmit(rw_error *error) { return perform(send_to_peer, error); }
static rw_status receive(rw_error *error) { return perform(receive_from_peer, error); }

/* Waits in the driver alone, and trusts nothing. */
static rw_status drain(rw_error *error) {
  (void)error;
  const slot *used = take_slot();
  cuStreamSynchronize(used->stream);
  worker_answer("%g", floats(used->output)[0]);
  return RW_OK;
}

static rw_status synchronize(rw_error *error) {
  const slot *used = take_slot();
  cuStreamSynchronize(used->stream);
  rw_status status = rw_comm_check(used->comm, error);
  return status != RW_OK ? status : tell_sum(used, error);
}

static rw_status sum(rw_error *error) { return tell_sum(take_slot(), error); }

static rw_status fault(rw_error *error) {
  (void)error;
  nccl_double_set_fault(worker_word());
  return RW_OK;
}

static rw_status counts(rw_error *error) {
  (void)error;
  nccl_double_counts seen = nccl_double_count();
  worker_answer("created=%d live=%d revoked=%d aborted=%d", seen.created,
                seen.created - seen.aborted - seen.destroyed, seen.revoked, seen.aborted);
  return RW_OK;
}

static rw_status join_running(rw_error *error) {
  worker_options.join_running = true;
  return rw_agent_create(&worker_options, &worker_agent, error) != RW_OK
             ? error->code
             : rw_agent_start(worker_agent, error);
}

static rw_status use_group(rw_error *error) {
  rw_agent *group = rw_agent_group(worker_agent);
  if (group == NULL) {
    return worker_fail(error, "this worker has no group");
  }
  worker_agent = group;
  return RW_OK;
}

/* Sends a ring's output to a worker's "echo", and puts the reply in another ring's output. */
static rw_status echo_output(rw_error *error) {
  const slot *from = take_slot();
  const slot *to = take_slot();
  rw_buffer *request = NULL;
  rw_buffer *reply = NULL;
  // NOLINTBEGIN(performance-no-int-to-ptr): the driver's addresses are integers.
  rw_status status =
      rw_cuda_download(&(rw_bytes){(void *)from->output, BYTES}, 1, from->stream, &request, error);
  if (status == RW_OK) {
    status = rw_client_call(rw_agent_client(worker_agent), worker_target(), "echo", request,
                            RW_DEFAULT_TIMEOUT, &reply, error);
  }
  if (status == RW_OK) {
    status = rw_cuda_upload(rw_buffer_segment(reply, 0), (void *)to->output, to->stream, error);
  }
  // NOLINTEND(performance-no-int-to-ptr)
  rw_buffer_unref(request);
  rw_buffer_unref(reply);
  return status;
}

const worker_command worker_more_commands[] = {
    {"comm", create},                     /* RING DEVICE [TIMEOUT] */
    {"renew", renew},                     /* ID [TIMEOUT] */
    {"free", destroy},                    /* ID */
    {"check", check},                     /* ID */
    {"hold", hold},                       /* ID */
    {"give-back", give_back},             /* ID */
    {"launch", launch},                   /* ID VALUE [TIMEOUT]: starts an all-reduce */
    {"launch-and-hold", launch_and_hold}, /* ID VALUE */
    {"await", await},                     /* ID [TIMEOUT]: gives the sum */
    {"synchronize", synchronize},         /* ID: the same, through the driver */
    {"reduce", reduce},                   /* ID VALUE: launches and awaits */
    {"transmit", transmit},               /* ID VALUE PLACE: sends and awaits */
    {"receive", receive},                 /* ID 0 PLACE: the same, and gives the value */
    {"drain", drain},                     /* ID: gives the first element, good or not */
    {"sum", sum},                         /* ID: with no wait */
    {"echo-output", echo_output},         /* ID ID WORKER */
    {"fault", fault},                     /* NAME */
    {"counts", counts},
    {"join-running", join_running},
    {"use-group", use_group}, /* for all later commands */
    {NULL, NULL},
};
