/* A job that all-reduces on GPUs, loses a worker and goes on. With a GPU for each worker, run:
 *   rankwire run -n 3 --elastic --max-restarts 0 -- ./allreduce
 *
 * In the middle, one worker is killed. NCCL alone would have the others wait for it for ever. Here
 * their wait fails, and they regroup, renew the communicator and repeat the step. */
#include <cuda.h>
#include <nccl.h>
#include <rankwire/rankwire.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STEPS = 5, FATAL_STEP = 2, VICTIM = 1 };

static void require(bool holds, const char *message) {
  if (!holds) {
    (void)fprintf(stderr, "allreduce: %s\n", message);
    exit(EXIT_FAILURE);
  }
}

static void check(rw_status status, const rw_error *error) {
  require(status == RW_OK, error->message);
}

static CUdeviceptr allocate_float(int ordinal) {
  CUdevice device = 0;
  CUcontext context = NULL;
  CUdeviceptr memory = 0;
  require(!cuDeviceGet(&device, ordinal) && !cuDevicePrimaryCtxRetain(&context, device) &&
              !cuCtxSetCurrent(context) && !cuMemAlloc(&memory, sizeof(float)),
          "cannot allocate device memory");
  return memory;
}

/* Replaces `*value` with its sum over the ring. */
static rw_status add_up(rw_comm *comm, CUdeviceptr memory, float *value, rw_error *error) {
  require(!cuMemcpyHtoD(memory, value, sizeof *value), "cannot copy to the device");
  ncclComm_t handle = NULL;
  if (rw_comm_acquire(comm, &handle, error)) {
    return error->code;
  }
  void *data = (void *)memory; /* NOLINT(performance-no-int-to-ptr) */
  ncclResult_t result = ncclAllReduce(data, data, 1, ncclFloat, ncclSum, handle, NULL);
  if (rw_comm_release(comm, RW_DEFAULT_TIMEOUT, error) ||
      rw_comm_wait(comm, NULL, RW_DEFAULT_TIMEOUT, error)) {
    return error->code;
  }
  require(result == ncclSuccess || result == ncclInProgress, ncclGetErrorString(result));
  require(!cuMemcpyDtoH(value, memory, sizeof *value), "cannot copy from the device");
  return RW_OK;
}

/* Returns the step to go on from. A loss can find the survivors in different ones. */
static int recover(rw_agent *agent, rw_comm *comm, int step) {
  rw_error error;
  check(rw_agent_regroup(agent, 0, RW_DEFAULT_TIMEOUT, NULL, &error), &error);
  check(rw_comm_renew(comm, RW_DEFAULT_TIMEOUT, &error), &error);
  rw_buffer *mine = rw_buffer_copy(&step, sizeof step);
  rw_buffer *agreed = NULL;
  check(rw_agent_broadcast(agent, "step", 0, mine, RW_DEFAULT_TIMEOUT, &agreed, &error), &error);
  memcpy(&step, rw_buffer_segment(agreed, 0).data, sizeof step);
  rw_buffer_unref(agreed);
  rw_buffer_unref(mine);
  return step;
}

int main(void) {
  setlinebuf(stdout);
  rw_agent *agent = NULL;
  rw_comm *comm = NULL;
  rw_error error;
  check(rw_agent_create(NULL, &agent, &error), &error);
  check(rw_agent_start(agent, &error), &error);
  rw_ring ring = rw_ring_of_all(0);
  check(rw_comm_create(agent, ring, RW_DEFAULT_DEVICE, RW_DEFAULT_TIMEOUT, &comm, &error), &error);
  CUdeviceptr memory = allocate_float(rw_comm_device(comm));

  for (int step = 0; step < STEPS;) {
    int rank = rw_comm_rank(comm);
    int size = rw_comm_size(comm);
    if (step == FATAL_STEP && rank == VICTIM && rw_agent_generation(agent) == 1) {
      printf("step %d: this worker is killed\n", step);
      (void)raise(SIGKILL);
    }
    float value = (float)(step + rank);
    if (add_up(comm, memory, &value, &error) != RW_OK) {
      printf("step %d: %s\n", step, error.message);
      require(error.code == RW_WORKER_LOST, "only a loss can be survived");
      step = recover(agent, comm, step);
      continue;
    }
    int expected = (size * step) + (size * (size - 1) / 2);
    require(value == (float)expected, "the sum is wrong");
    printf("step %d: the sum over %d workers is %g\n", step, size, value);
    step++;
  }

  rw_comm_destroy(comm);
  (void)cuMemFree(memory);
  check(rw_agent_shutdown(agent, RW_DEFAULT_TIMEOUT, &error), &error);
  rw_agent_destroy(agent);
  return EXIT_SUCCESS;
}
