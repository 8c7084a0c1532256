/* A test double of NCCL, with non-blocking communicators only. The members of one meet in a file in
 * memory, which its id names and the process that made the id holds open. */
#include <fcntl.h>
#include <math.h>
#include <nccl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/doubles/doubles.h"

enum { MAX_RANKS = 64, CHUNK = 16384, MAX_MESSAGE = 32768 };

typedef enum fault {
  NONE,
  INIT_HANGS,
  INIT_FAILS,
  LAUNCH_HANGS,
  ASYNC_ERROR,
  FINALIZE_HANGS,
  ONE_HOST,
  FAULTS
} fault;

/* Two slots a member are enough: whoever has posted round n has read round n - 1. */
typedef struct rendezvous {
  atomic_int size;
  atomic_bool spoiled; /* a member has stopped its kernels */
  atomic_int finalizing;
  atomic_bool sent[MAX_RANKS]; /* by receiver: its message is in `mail` */
  float mail[MAX_RANKS][MAX_MESSAGE];
  atomic_long posted[MAX_RANKS]; /* 1 once it has joined, and one more for each round */
  float slots[2][MAX_RANKS][CHUNK];
} rendezvous;

typedef struct operation {
  ncclComm_t comm;
  bool (*advance)(struct operation *work);
  int peer;
  const float *from;
  float *to;
  size_t left;
  bool posted;
} operation;

/* Never freed, so that a later use is caught. */
struct ncclComm {
  struct ncclComm *next;
  rendezvous *rendezvous;
  int rank;
  int size;
  atomic_int callers;
  atomic_int observers;
  atomic_int queued;
  atomic_int failure;
  atomic_bool ready;
  atomic_bool finalized;
  atomic_bool revoked;
  atomic_bool dangling;
  atomic_bool freed;
  _Atomic(operation *) launching;
  _Atomic(CUstream) stream;
};

static _Atomic(ncclComm_t) comms;
static _Atomic fault current_fault;
static atomic_int created, revoked, aborted, destroyed;

void nccl_double_set_fault(const char *name) {
  static const char *const names[FAULTS] = {"none",         "init_hangs",  "init_fails",
                                            "launch_hangs", "async_error", "finalize_hangs",
                                            "one_host"};
  fault found = NONE;
  while (found < FAULTS && strcmp(names[found], name) != 0) {
    found++;
  }
  double_require(found < FAULTS, "the fault is one that doubles.h lists");
  current_fault = found;
}

__attribute__((constructor)) static void read_fault(void) {
  const char *name = getenv("NCCL_DOUBLE_FAULT");
  nccl_double_set_fault(name == NULL ? "none" : name);
}

nccl_double_counts nccl_double_count(void) {
  return (nccl_double_counts){created, revoked, aborted, destroyed};
}

ncclResult_t ncclGetVersion(int *version) {
#ifdef NO_REVOKE
  *version = NCCL_VERSION(2, 27, 3);
#else
  *version = NCCL_VERSION_CODE;
#endif
  const char *given = getenv("NCCL_DOUBLE_VERSION");
  *version = given == NULL ? *version : (int)strtol(given, NULL, 10);
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "a test double's error";
}

const char *ncclGetLastError(ncclComm_t comm) {
  (void)comm;
  return "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  int file = memfd_create("nccl-double", MFD_CLOEXEC);
  *id = (ncclUniqueId){0};
  (void)snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), file);
  return ftruncate(file, sizeof(rendezvous)) == 0 ? ncclSuccess : ncclSystemError;
}

static ncclResult_t join(ncclComm_t comm, const ncclUniqueId *id) {
  int file = open(id->internal, O_RDWR | O_CLOEXEC);
  if (file < 0) {
    return ncclRemoteError;
  }
  comm->rendezvous = mmap(NULL, sizeof(rendezvous), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  int size = atomic_exchange(&comm->rendezvous->size, comm->size);
  double_require(size == 0 || size == comm->size, "all members give the same size");
  double_require(comm->rendezvous->posted[comm->rank]++ == 0, "an id is used once");
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm_out, int nranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  double_require(config != NULL && config->blocking == 0, "a communicator is non-blocking");
  double_require(rank >= 0 && rank < nranks && nranks <= MAX_RANKS, "the rank is below the size");
  double_require(cuda_double_current_device() >= 0, "a device is current in ncclCommInitRank");
  ncclComm_t comm = calloc(1, sizeof *comm);
  comm->next = atomic_exchange(&comms, comm);
  comm->rank = rank;
  comm->size = nranks;
  if (current_fault != INIT_HANGS) {
    comm->failure = current_fault == INIT_FAILS ? ncclSystemError : join(comm, &id);
  }
  *comm_out = comm;
  created++;
  return ncclInProgress;
}

/* Only ncclCommGetAsyncError and ncclCommRevoke may run beside another call. */
static void enter(ncclComm_t comm, atomic_int *inside) {
  ++*inside;
  double_require(!comm->freed, "a communicator is not used after its abort or destruction");
  double_require(!comm->dangling, "a communicator that was revoked in a call is not used again");
  double_require(comm->callers <= 1, "one thread is in a communicator at a time");
}

static ncclResult_t leave(atomic_int *inside, ncclResult_t result) {
  --*inside;
  return result;
}

static bool all_posted(ncclComm_t comm, long round) {
  for (int rank = 0; rank < comm->size; rank++) {
    if (comm->rendezvous == NULL || comm->rendezvous->posted[rank] < round) {
      return false;
    }
  }
  return true;
}

static bool reduce_chunk(operation *work) {
  ncclComm_t comm = work->comm;
  size_t count = work->left < CHUNK ? work->left : CHUNK;
  long round = comm->rendezvous->posted[comm->rank] + !work->posted;
  float (*slots)[CHUNK] = comm->rendezvous->slots[round % 2];
  if (!work->posted) {
    memcpy(slots[comm->rank], work->from, count * sizeof(float));
    comm->rendezvous->posted[comm->rank] = round;
  }
  work->posted = !all_posted(comm, round);
  if (work->posted) {
    bool spoiled = comm->rendezvous->spoiled;
    work->to[0] = spoiled ? NAN : work->to[0];
    return spoiled;
  }
  for (size_t i = 0; i < count; i++) {
    work->to[i] = 0;
    for (int rank = 0; rank < comm->size; rank++) {
      work->to[i] += slots[rank][i];
    }
  }
  work->from += count;
  work->to += count;
  work->left -= count;
  return work->left == 0;
}

/* As with a small message, the sender does not wait for the receiver. */
static bool send_message(operation *work) {
  rendezvous *shared = work->comm->rendezvous;
  memcpy(shared->mail[work->peer], work->from, work->left * sizeof(float));
  double_require(!atomic_exchange(&shared->sent[work->peer], true), "one message waits at most");
  return true;
}

/* The message may lie in the sender's buffers, which an abort frees. */
static bool receive_message(operation *work) {
  rendezvous *shared = work->comm->rendezvous;
  if (!shared->sent[work->comm->rank]) {
    return false;
  }
  memcpy(work->to, shared->mail[work->comm->rank], work->left * sizeof(float));
  work->to[0] = shared->spoiled ? NAN : work->to[0];
  shared->sent[work->comm->rank] = false;
  return true;
}

/* As a kernel does, it waits for a missing member for ever, unless it is stopped. */
static bool run_kernel(void *context) {
  operation *work = context;
  if (!work->comm->revoked && !work->comm->freed && !work->advance(work)) {
    return false;
  }
  work->comm->queued--;
  free(work);
  return true;
}

/* The work reaches its stream in a later ncclCommGetAsyncError. */
static ncclResult_t start(operation work, bool valid, cudaStream_t stream) {
  ncclComm_t comm = work.comm;
  enter(comm, &comm->callers);
  double_require(comm->ready && comm->launching == NULL,
                 "no call is made while one is in progress");
  double_require(!comm->finalized, "nothing is started after ncclCommFinalize");
  if (!valid || work.from == NULL || work.to == NULL) {
    return leave(&comm->callers, ncclInvalidArgument);
  }
  if (comm->revoked) {
    return leave(&comm->callers, ncclInvalidUsage);
  }
  usleep(200); /* long enough for a second thread to be caught */
  comm->stream = stream;
  comm->queued++;
  comm->launching = memcpy(malloc(sizeof work), &work, sizeof work);
  return leave(&comm->callers, ncclInProgress);
}

static float *floats(const void *pointer, size_t count) {
  return cuda_double_memory((CUdeviceptr)pointer, count * sizeof(float));
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  operation work = {comm,  reduce_chunk, 0, floats(sendbuff, count), floats(recvbuff, count),
                    count, false};
  return start(work, type == ncclFloat && op == ncclSum, stream);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  float *memory = floats(sendbuff, count);
  return start((operation){comm, send_message, peer, memory, memory, count, false},
               type == ncclFloat && count <= MAX_MESSAGE, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  float *memory = floats(recvbuff, count);
  return start((operation){comm, receive_message, peer, memory, memory, count, false},
               type == ncclFloat && count <= MAX_MESSAGE, stream);
}

static bool launch(ncclComm_t comm) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  operation *work = atomic_exchange(&comm->launching, NULL);
  if (work != NULL) {
    cuda_double_enqueue(comm->stream, run_kernel, work);
  }
  pthread_mutex_unlock(&lock);
  return work != NULL;
}

/* A device goes on with its kernels by itself; the double's streams must be asked. */
static bool has_drained(ncclComm_t comm) {
  if (comm->queued > 0) {
    cuStreamQuery(comm->stream);
  }
  return comm->queued == 0;
}

static ncclResult_t progress(ncclComm_t comm) {
  if (comm->failure == ncclSuccess && comm->ready && current_fault == ASYNC_ERROR) {
    comm->failure = ncclRemoteError;
  }
  if (comm->failure != ncclSuccess) {
    return comm->failure;
  }
  if (!comm->ready) {
    comm->ready = all_posted(comm, 1);
    return comm->ready ? ncclSuccess : ncclInProgress;
  }
  if (comm->revoked) {
    return ncclSuccess;
  }
  if (comm->finalized) {
    bool held = current_fault == FINALIZE_HANGS ||
                (current_fault == ONE_HOST && comm->rendezvous->finalizing < comm->size);
    return has_drained(comm) && !held ? ncclSuccess : ncclInProgress;
  }
  bool stuck = comm->launching != NULL && current_fault == LAUNCH_HANGS;
  return stuck || launch(comm) ? ncclInProgress : ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  enter(comm, &comm->observers);
  *error = progress(comm);
  return leave(&comm->observers, ncclSuccess);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  enter(comm, &comm->callers);
  double_require(!comm->revoked, "a revoked communicator is not finalized");
  double_require(!comm->finalized, "a communicator is finalized once");
  double_require(comm->ready && comm->launching == NULL,
                 "no call is made while one is in progress");
  comm->finalized = true;
  comm->rendezvous->finalizing++;
  return leave(&comm->callers, ncclInProgress);
}

static void stop_kernels(ncclComm_t comm) {
  if (comm->ready) {
    comm->rendezvous->spoiled = true;
  }
}

#ifndef NO_REVOKE
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  enter(comm, &comm->observers);
  if (flags != NCCL_REVOKE_DEFAULT || comm->finalized || atomic_exchange(&comm->revoked, true)) {
    return leave(&comm->observers, ncclInvalidArgument);
  }
  /* NCCL 2.29 frees the job of an unfinished or failed call, and keeps the pointer to it. */
  comm->dangling = !comm->ready || comm->launching != NULL || comm->failure != ncclSuccess;
  stop_kernels(comm);
  revoked++;
  return leave(&comm->observers, ncclInProgress);
}
#endif

static ncclResult_t end(ncclComm_t comm, atomic_int *count) {
  comm->freed = true;
  double_require(comm->observers == 0, "no thread is in a communicator that is being freed");
  free(atomic_exchange(&comm->launching, NULL));
  ++*count;
  return leave(&comm->callers, ncclSuccess);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  enter(comm, &comm->callers);
  stop_kernels(comm);
  return end(comm, &aborted);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  enter(comm, &comm->callers);
  double_require(comm->ready, "a communicator that is not ready is aborted, not destroyed");
  while (!comm->revoked && (!has_drained(comm) || current_fault == FINALIZE_HANGS)) {
    usleep(500);
  }
  return end(comm, &destroyed);
}
