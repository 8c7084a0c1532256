/* A worker for device_cases.py. It runs the scenario that its argument names, and prints "complete"
 * if every check held. */
#include <cuda.h>
#include <nccl.h>
#include <pthread.h>
#include <rankwire/rankwire.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* The odd size takes several rounds of staging, and a part of one. */
enum { FLOATS = 4099, BYTES = (20 << 20) + 13, SLOW_COPIES = 16, TIMEOUT = 60, VICTIM = 0 };

static _Thread_local rw_error error;
static rw_agent *agent;
static CUcontext context;
static CUstream stream;
static CUdeviceptr memory;

static void require(bool holds, int line, const char *what) {
  if (!holds) {
    (void)fprintf(stderr, "line %d: %s (the last error: %s)\n", line, what, error.message);
    _Exit(EXIT_FAILURE);
  }
}

static void require_zero(int status, int line, const char *call) {
  if (status != 0) {
    (void)fprintf(stderr, "status %d from ", status);
  }
  require(status == 0, line, call);
}

#define REQUIRE(condition) require(condition, __LINE__, #condition)
/* Rankwire, CUDA and NCCL all give 0 for success. */
#define OK(call) require_zero((int)(call), __LINE__, #call)

static void *address(CUdeviceptr pointer) {
  return (void *)pointer; /* NOLINT(performance-no-int-to-ptr) */
}

static rw_rank own_rank(void) {
  rw_worker_info me;
  OK(rw_worker_table_current(rw_agent_workers(agent), &me, &error));
  return me.rank;
}

static int world(void) { return (int)rw_worker_table_size(rw_agent_workers(agent)); }

static rw_comm *create(rw_ring ring) {
  rw_comm *comm = NULL;
  OK(rw_comm_create(agent, ring, RW_DEFAULT_DEVICE, TIMEOUT, &comm, &error));
  return comm;
}

static void start_sum(rw_comm *comm) {
  float values[FLOATS];
  for (int i = 0; i < FLOATS; i++) {
    values[i] = (float)(i * (rw_comm_rank(comm) + 1));
  }
  OK(rw_cuda_upload((rw_bytes){values, sizeof values}, address(memory), stream, &error));
  ncclComm_t handle = NULL;
  OK(rw_comm_acquire(comm, &handle, &error));
  float *sums = address(memory + sizeof values);
  ncclResult_t result =
      ncclAllReduce(address(memory), sums, FLOATS, ncclFloat, ncclSum, handle, stream);
  OK(result == ncclInProgress ? ncclSuccess : result);
  OK(rw_comm_release(comm, TIMEOUT, &error));
}

static void check_sum(rw_comm *comm) {
  float sums[FLOATS] = {0};
  OK(rw_cuda_upload((rw_bytes){sums, sizeof sums}, address(memory + sizeof sums), stream, &error));
  start_sum(comm);
  OK(rw_comm_wait(comm, stream, TIMEOUT, &error));
  OK(cuMemcpyDtoH(sums, memory + sizeof sums, sizeof sums));
  int factor = rw_comm_size(comm) * (rw_comm_size(comm) + 1) / 2;
  for (int i = 0; i < FLOATS; i++) {
    REQUIRE(sums[i] == (float)(i * factor));
  }
}

static void set_up(void) {
  int devices = 0;
  OK(cuDeviceGetCount(&devices));
  rw_comm *all = create(rw_ring_of_all(0));
  REQUIRE(rw_comm_rank(all) == own_rank() && rw_comm_size(all) == world());
  REQUIRE(rw_comm_device(all) == own_rank() % devices);
  const rw_rank reversed[] = {2, 1};
  if (own_rank() > 0) {
    rw_comm *pair = create(rw_ring_of(1, reversed, 2));
    REQUIRE(reversed[rw_comm_rank(pair)] == own_rank() && rw_comm_size(pair) == 2);
    check_sum(pair);
    rw_comm_destroy(pair);
  }
  OK(rw_comm_check(all, &error));
  OK(rw_agent_barrier(agent, NULL, TIMEOUT, &error));
  rw_comm_destroy(all);
}

static void all_reduce(void) {
  rw_comm *comm = create(rw_ring_of_all(0));
  check_sum(comm);
  rw_comm_destroy(comm);
}

static void renew(void) {
  rw_comm *comm = create(rw_ring_of_all(0));
  check_sum(comm);
  OK(rw_comm_renew(comm, TIMEOUT, &error));
  check_sum(comm);
  rw_comm_destroy(comm);
}

static void *synchronize(void *unused) {
  OK(cuCtxSetCurrent(context));
  OK(cuStreamSynchronize(stream));
  return unused;
}

/* The first sum makes NCCL's connections, so that the second gets as far as its kernel. */
static void lose(void) {
  rw_comm *comm = create(rw_ring_of_all(0));
  check_sum(comm);
  if (own_rank() == VICTIM) {
    OK(rw_agent_barrier(agent, NULL, TIMEOUT, &error));
    (void)raise(SIGKILL);
  }
  start_sum(comm);
  pthread_t blocked = 0;
  OK(pthread_create(&blocked, NULL, synchronize, NULL));
  struct timespec soon;
  OK(clock_gettime(CLOCK_REALTIME, &soon));
  soon.tv_sec += soon.tv_nsec >= 900000000;
  soon.tv_nsec = (soon.tv_nsec + 100000000) % 1000000000;
  REQUIRE(pthread_timedjoin_np(blocked, NULL, &soon) != 0);
  OK(rw_agent_barrier(agent, NULL, TIMEOUT, &error));
  OK(pthread_join(blocked, NULL));
  REQUIRE(rw_comm_check(comm, &error) == RW_WORKER_LOST);
  REQUIRE(error.rank_count == 1 && error.ranks[0] == VICTIM);

  int before = world();
  OK(rw_agent_regroup(agent, 0, TIMEOUT, NULL, &error));
  OK(rw_comm_renew(comm, TIMEOUT, &error));
  REQUIRE(rw_comm_size(comm) == before - 1);
  check_sum(comm);
  rw_comm_destroy(comm);
}

/* Rank 0 gives up on a sum that lacks rank 2. Its stopped kernel may let rank 1's finish. */
static void time_out(void) {
  rw_comm *comm = create(rw_ring_of_all(0));
  check_sum(comm);
  OK(rw_agent_regroup(agent, 0, TIMEOUT, NULL, &error));
  if (own_rank() < 2) {
    start_sum(comm);
  }
  OK(rw_agent_barrier(agent, NULL, TIMEOUT, &error));
  if (own_rank() < 2) {
    double timeout = own_rank() == 0 ? 0.1 : TIMEOUT;
    REQUIRE(rw_comm_wait(comm, stream, timeout, &error) == RW_DEADLINE_EXCEEDED);
    REQUIRE(own_rank() == 0 || strstr(error.message, "on rank 0") != NULL);
  }
  OK(rw_agent_barrier(agent, NULL, TIMEOUT, &error));
  OK(rw_comm_renew(comm, TIMEOUT, &error));
  check_sum(comm);
  rw_comm_destroy(comm);
}

/* All but the victim are in one group. */
static void group(void) {
  if (own_rank() == VICTIM) {
    OK(rw_agent_barrier(agent, NULL, TIMEOUT, &error));
    (void)raise(SIGKILL);
  }
  rw_agent *own = rw_agent_group(agent);
  rw_comm *comm = NULL;
  OK(rw_comm_create(own, rw_ring_of_all(0), RW_DEFAULT_DEVICE, TIMEOUT, &comm, &error));
  REQUIRE(rw_comm_size(comm) == world() - 1 && rw_comm_rank(comm) == own_rank() - 1);
  check_sum(comm);
  OK(rw_agent_barrier(agent, NULL, TIMEOUT, &error));
  REQUIRE(rw_agent_barrier(agent, NULL, TIMEOUT, &error) == RW_WORKER_LOST);
  check_sum(comm);
  OK(rw_agent_regroup(agent, 0, TIMEOUT, NULL, &error));
  check_sum(comm);
  OK(rw_agent_regroup(own, 0, TIMEOUT, NULL, &error));
  OK(rw_comm_renew(comm, TIMEOUT, &error));
  check_sum(comm);
  rw_comm_destroy(comm);
}

static void send_to_next(rw_comm *comm, float sent) {
  bool sends = own_rank() == 0;
  float value = sends ? sent : 0;
  OK(rw_cuda_upload((rw_bytes){&value, sizeof value}, address(memory), stream, &error));
  ncclComm_t handle = NULL;
  OK(rw_comm_acquire(comm, &handle, &error));
  ncclResult_t result = sends ? ncclSend(address(memory), 1, ncclFloat, 1, handle, stream)
                              : ncclRecv(address(memory), 1, ncclFloat, 0, handle, stream);
  OK(result == ncclInProgress ? ncclSuccess : result);
  OK(rw_comm_release(comm, TIMEOUT, &error));
  OK(rw_comm_wait(comm, stream, TIMEOUT, &error));
  OK(cuMemcpyDtoH(&value, memory, sizeof value));
  REQUIRE(value == sent);
}

/* The first message makes NCCL's connection. The second is received after its sender's close. */
static void close_early(void) {
  rw_comm *comm = create(rw_ring_of_all(0));
  send_to_next(comm, 1);
  OK(rw_agent_barrier(agent, NULL, TIMEOUT, &error));
  if (own_rank() == 1) {
    OK(rw_agent_barrier(agent, NULL, TIMEOUT, &error));
  }
  send_to_next(comm, 2);
  rw_comm_destroy(comm);
  if (own_rank() == 0) {
    OK(rw_agent_barrier(agent, NULL, TIMEOUT, &error));
  }
}

static rw_buffer *download(void) {
  rw_buffer *buffer = NULL;
  OK(rw_cuda_download(&(rw_bytes){address(memory), BYTES}, 1, stream, &buffer, &error));
  return buffer;
}

static void echo_through_device(rw_call *call, void *unused) {
  (void)unused;
  OK(cuCtxSetCurrent(context));
  OK(rw_cuda_upload(rw_buffer_segment(rw_call_request(call), 0), address(memory), stream, &error));
  rw_buffer *reply = download();
  rw_call_reply(call, reply);
  rw_buffer_unref(reply);
}

static void round_trip(void) {
  if (own_rank() != 0) {
    return;
  }
  /* The pinned memory goes with the process. */
  unsigned char *zeros = NULL;
  OK(cuMemHostAlloc((void **)&zeros, (size_t)BYTES * 2, 0));
  unsigned char *pattern = zeros + BYTES;
  for (size_t i = 0; i < BYTES; i++) {
    zeros[i] = 0;
    pattern[i] = (unsigned char)(1 + (i % 251));
  }
  /* A download that did not wait for the stream would read zeros. */
  for (int i = 0; i <= SLOW_COPIES; i++) {
    OK(cuMemcpyHtoDAsync(memory, i < SLOW_COPIES ? zeros : pattern, BYTES, stream));
  }
  rw_buffer *request = download();
  rw_buffer *reply = NULL;
  OK(rw_client_call(rw_agent_client(agent), rw_to_rank(1), "echo", request, TIMEOUT, &reply,
                    &error));
  REQUIRE(rw_buffer_size(reply) == BYTES);
  /* And these would overwrite an upload that did not wait. */
  for (int i = 0; i < SLOW_COPIES; i++) {
    OK(cuMemcpyHtoDAsync(memory, zeros, BYTES, stream));
  }
  OK(rw_cuda_upload(rw_buffer_segment(reply, 0), address(memory), stream, &error));
  OK(cuStreamSynchronize(stream));
  OK(cuMemcpyDtoH(zeros, memory, BYTES));
  REQUIRE(memcmp(zeros, pattern, BYTES) == 0);
  rw_buffer_unref(reply);
  rw_buffer_unref(request);
}

static void open_device(void) {
  int ordinal = 0;
  CUdevice device = 0;
  OK(rw_cuda_default_device(agent, &ordinal, &error));
  OK(cuDeviceGet(&device, ordinal));
  OK(cuDevicePrimaryCtxRetain(&context, device));
  OK(cuCtxSetCurrent(context));
  OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  OK(cuMemAlloc(&memory, BYTES));
}

static const struct {
  const char *name;
  void (*run)(void);
} scenarios[] = {
    {"set_up", set_up},
    {"all_reduce", all_reduce},
    {"renew", renew},
    {"lose", lose},
    {"round_trip", round_trip},
    {"time_out", time_out},
    {"close_early", close_early},
    {"group", group},
};

int main(int argc, char **argv) {
  REQUIRE(argc == 2);
  size_t chosen = 0;
  while (strcmp(scenarios[chosen].name, argv[1]) != 0) {
    REQUIRE(++chosen < sizeof scenarios / sizeof *scenarios);
  }
  OK(rw_agent_create(NULL, &agent, &error));
  OK(rw_server_register(rw_agent_server(agent), "echo", echo_through_device, NULL, &error));
  OK(rw_agent_start(agent, &error));
  open_device();
  OK(rw_agent_barrier(agent, "open", TIMEOUT, &error));
  scenarios[chosen].run();
  OK(rw_agent_shutdown(agent, TIMEOUT, &error));
  OK(cuMemFree(memory));
  OK(cuStreamDestroy(stream));
  rw_agent_destroy(agent);
  return puts("complete") < 0;
}
