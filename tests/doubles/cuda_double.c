/* A test double of the CUDA driver. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/doubles/doubles.h"

enum { MAX_DEVICES = 16, MAX_DEPTH = 16, HOST = -1 };

struct CUctx_st {
  int device;
  atomic_bool made;
};

typedef struct task {
  struct task *next;
  bool (*step)(void *work);
  void *work;
} task;

struct CUstream_st {
  task *first;
  bool blocking; /* it waits for the default stream */
};

typedef struct region {
  struct region *next;
  CUdeviceptr address;
  size_t size;
  char *bytes;
  int device; /* HOST for pinned memory */
} region;

typedef struct copy {
  void *to;
  const void *from;
  size_t size;
} copy;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static region *regions;
static struct CUstream_st default_stream;
static struct CUctx_st contexts[MAX_DEVICES];
static atomic_int devices;
static _Thread_local CUcontext stack[MAX_DEPTH];
static _Thread_local int depth;

CUresult cuInit(unsigned flags) {
  (void)flags;
  const char *setting = getenv("CUDA_DOUBLE_DEVICES");
  int count = setting == NULL ? 2 : (int)strtol(setting, NULL, 10);
  double_require(count <= MAX_DEVICES, "there are 16 devices at most");
  pthread_mutex_lock(&lock);
  for (; devices < count; devices++) {
    contexts[devices].device = devices;
  }
  pthread_mutex_unlock(&lock);
  return count == 0 ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **str) {
  *str = error == CUDA_ERROR_INVALID_CONTEXT ? "invalid device context" : "a test double's error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  *count = devices;
  return *count == 0 ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

static CUresult check_device(CUdevice device) {
  return device >= 0 && device < devices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return check_device(ordinal);
}

CUresult cuDeviceGetName(char *name, int len, CUdevice device) {
  (void)snprintf(name, (size_t)len, "Test Double GPU");
  return check_device(device);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  *bytes = (size_t)16 << 30;
  return check_device(device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *ctx, CUdevice device) {
  *ctx = check_device(device) == CUDA_SUCCESS ? &contexts[device] : NULL;
  if (*ctx != NULL) {
    contexts[device].made = true;
  }
  return check_device(device);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active) {
  *flags = 0;
  *active = check_device(dev) == CUDA_SUCCESS && contexts[dev].made;
  return check_device(dev);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  double_require(context != NULL && depth < MAX_DEPTH, "each pushed context is popped");
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  double_require(depth > 0, "only a pushed context is popped");
  depth--;
  if (context != NULL) {
    *context = stack[depth];
  }
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
  depth -= depth > 0;
  return ctx == NULL ? CUDA_SUCCESS : cuCtxPushCurrent(ctx);
}

int cuda_double_current_device(void) { return depth == 0 ? -1 : stack[depth - 1]->device; }

/* Device memory is an address that faults, and bytes elsewhere. Neither kind is ever unmapped. */
static CUresult allocate(size_t size, int device, region *made) {
  if (depth == 0 || size == 0) {
    return depth == 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_ERROR_INVALID_VALUE;
  }
  char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char *address =
      device == HOST ? bytes : mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (bytes == MAP_FAILED || address == MAP_FAILED) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  region *kept = malloc(sizeof *kept);
  pthread_mutex_lock(&lock);
  *made = *kept = (region){regions, (CUdeviceptr)address, size, bytes, device};
  regions = kept;
  pthread_mutex_unlock(&lock);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) {
  region made = {0};
  CUresult result = allocate(size, cuda_double_current_device(), &made);
  *pointer = made.address;
  return result;
}

CUresult cuMemHostAlloc(void **pp, size_t size, unsigned flags) {
  (void)flags;
  region made = {0};
  CUresult result = allocate(size, HOST, &made);
  *pp = made.bytes;
  return result;
}

CUresult cuMemFree(CUdeviceptr pointer) {
  CUresult result = CUDA_ERROR_INVALID_VALUE;
  pthread_mutex_lock(&lock);
  for (region *each = regions; each != NULL; each = each->next) {
    if (each->address == pointer && each->size > 0) {
      madvise(each->bytes, each->size, MADV_DONTNEED);
      each->size = 0;
      result = CUDA_SUCCESS;
    }
  }
  pthread_mutex_unlock(&lock);
  return result;
}

/* The region that holds all of these bytes; its size is 0 if there is none. */
static region find(CUdeviceptr pointer, size_t size) {
  region found = {.device = HOST};
  pthread_mutex_lock(&lock);
  for (const region *each = regions; each != NULL; each = each->next) {
    if (pointer >= each->address && pointer + size <= each->address + each->size) {
      found = *each;
    }
  }
  pthread_mutex_unlock(&lock);
  return found;
}

void *cuda_double_memory(CUdeviceptr pointer, size_t size) {
  region found = find(pointer, size);
  return found.device == HOST ? NULL : found.bytes + (pointer - found.address);
}

/* As the real one, it succeeds for memory that it does not know. */
// NOLINTNEXTLINE(readability-non-const-parameter): cuda.h declares it so.
CUresult cuPointerGetAttributes(unsigned num, CUpointer_attribute *attributes, void **data,
                                CUdeviceptr ptr) {
  region found = find(ptr, 1);
  unsigned type = found.device == HOST ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  for (unsigned i = 0; i < num; i++) {
    switch (attributes[i]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)data[i] = found.size == 0 ? 0 : type;
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)data[i] = found.size == 0 ? CU_DEVICE_INVALID : found.device * (found.device > 0);
        break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        *(unsigned *)data[i] = 0;
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        *(CUdeviceptr *)data[i] = found.address;
        break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        *(size_t *)data[i] = found.size;
        break;
      default:
        return CUDA_ERROR_NOT_SUPPORTED;
    }
  }
  return CUDA_SUCCESS;
}

static CUstream resolve(CUstream stream) {
  bool special = stream == NULL || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  return special ? &default_stream : stream;
}

void cuda_double_enqueue(CUstream stream, bool (*step)(void *work), void *work) {
  task *added = malloc(sizeof *added);
  *added = (task){NULL, step, work};
  pthread_mutex_lock(&lock);
  task **end = &resolve(stream)->first;
  while (*end != NULL) {
    end = &(*end)->next;
  }
  *end = added;
  pthread_mutex_unlock(&lock);
}

/* One step a query, so that a single query never passes for a wait. */
CUresult cuStreamQuery(CUstream stream) {
  stream = resolve(stream);
  if (stream == &default_stream && depth == 0) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  pthread_mutex_lock(&lock);
  CUresult result = stream->first == NULL ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  if (stream->first != NULL && stream->blocking && default_stream.first != NULL) {
    stream = &default_stream;
  }
  task *first = stream->first;
  if (first != NULL && first->step(first->work)) {
    stream->first = first->next;
    free(first);
  }
  pthread_mutex_unlock(&lock);
  return result;
}

CUresult cuStreamSynchronize(CUstream stream) {
  CUresult result = CUDA_SUCCESS;
  while ((result = cuStreamQuery(stream)) == CUDA_ERROR_NOT_READY) {
    usleep(500);
  }
  return result;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  if (depth == 0) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  *stream = calloc(1, sizeof **stream);
  (*stream)->blocking = (flags & CU_STREAM_NON_BLOCKING) == 0;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  cuStreamSynchronize(stream);
  free(stream);
  return CUDA_SUCCESS;
}

static bool run_copy(void *work) {
  const copy *wanted = work;
  memcpy(wanted->to, wanted->from, wanted->size);
  free(work);
  return true;
}

static CUresult enqueue_copy(copy wanted, CUstream stream) {
  if (depth == 0) {
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  if (wanted.size == 0) {
    return CUDA_SUCCESS;
  }
  if (wanted.to == NULL || wanted.from == NULL) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  cuda_double_enqueue(stream, run_copy, memcpy(malloc(sizeof wanted), &wanted, sizeof wanted));
  return CUDA_SUCCESS;
}

static void require_pinned(const void *host, size_t size) {
  region found = find((CUdeviceptr)host, size);
  double_require(found.size > 0 && found.device == HOST, "an asynchronous copy uses pinned memory");
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  require_pinned(from, size);
  return enqueue_copy((copy){cuda_double_memory(to, size), from, size}, stream);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  require_pinned(to, size);
  return enqueue_copy((copy){to, cuda_double_memory(from, size), size}, stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
  CUresult result = enqueue_copy((copy){cuda_double_memory(to, size), from, size}, NULL);
  return result == CUDA_SUCCESS ? cuStreamSynchronize(NULL) : result;
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
  CUresult result = enqueue_copy((copy){to, cuda_double_memory(from, size), size}, NULL);
  return result == CUDA_SUCCESS ? cuStreamSynchronize(NULL) : result;
}
