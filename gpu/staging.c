/* Copies device memory to payloads and back. Pinning is slow and scarce, so every transfer goes
 * through two reused pinned chunks: the device works on one while the host copies the other. */
#include <rankwire/cuda.h>
#include <string.h>

#include "agent/extension.h"
#include "common/base/buffer.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/runtime/grpc_lifetime.h"
#include "gpu/driver.h"

#define CHUNK (4 * RW_MIB)

typedef struct pinned_buffer {
  SLIST_ENTRY(pinned_buffer) spares;
  uint8_t *chunks;
} pinned_buffer;

typedef struct transfer {
  rw_device device;
  CUstream stream;
  uint8_t *chunks;
  uint8_t *host;
  CUdeviceptr memory;
  size_t size;
} transfer;

static rw_mutex lock = RW_MUTEX(RW_LOCK_STAGING);
static SLIST_HEAD(, pinned_buffer) spares;

rw_status rw_cuda_default_device(rw_agent *agent, int *device, rw_error *error) {
  const rw_driver *driver = NULL;
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(rw_driver_load(&driver, error));
  *device = RW_MAX(rw_agent_placement(agent)->gpu, 0) % driver->devices;
  return RW_OK;
}

static rw_status take_buffer(const rw_driver *driver, pinned_buffer **taken, rw_error *error) {
  rw_lock(&lock);
  *taken = SLIST_FIRST(&spares);
  if (*taken != NULL) {
    SLIST_REMOVE_HEAD(&spares, spares);
  }
  rw_unlock(&lock);
  if (*taken == NULL) {
    void *chunks = NULL;
    RW_TRY(rw_driver_check(driver,
                           driver->cuMemHostAlloc(&chunks, 2 * CHUNK, CU_MEMHOSTALLOC_PORTABLE),
                           "pinning 8 MiB", error));
    *taken = RW_NEW(pinned_buffer);
    (*taken)->chunks = chunks;
  }
  return RW_OK;
}

static void return_buffer(pinned_buffer *used) {
  rw_lock(&lock);
  SLIST_INSERT_HEAD(&spares, used, spares);
  rw_unlock(&lock);
}

static uint8_t *chunk_at(const transfer *move, size_t offset) {
  return move->chunks + (offset % (2 * CHUNK));
}

static size_t size_at(const transfer *move, size_t offset) {
  return RW_MIN(CHUNK, move->size - offset);
}

static CUresult to_host(const transfer *move) {
  const rw_driver *driver = move->device.driver;
  CUresult result = CUDA_SUCCESS;
  for (size_t at = 0; result == CUDA_SUCCESS && at < move->size + CHUNK; at += CHUNK) {
    if (at < move->size) {
      result = driver->cuMemcpyDtoHAsync(chunk_at(move, at), move->memory + at, size_at(move, at),
                                         move->stream);
    }
    if (at > 0) {
      memcpy(move->host + at - CHUNK, chunk_at(move, at - CHUNK), size_at(move, at - CHUNK));
    }
    if (at < move->size && result == CUDA_SUCCESS) {
      result = driver->cuStreamSynchronize(move->stream);
    }
  }
  return result;
}

static CUresult to_device(const transfer *move) {
  const rw_driver *driver = move->device.driver;
  CUresult result = CUDA_SUCCESS;
  for (size_t at = 0; result == CUDA_SUCCESS && at < move->size; at += CHUNK) {
    memcpy(chunk_at(move, at), move->host + at, size_at(move, at));
    result = at == 0 ? CUDA_SUCCESS : driver->cuStreamSynchronize(move->stream);
    if (result == CUDA_SUCCESS) {
      result = driver->cuMemcpyHtoDAsync(move->memory + at, chunk_at(move, at), size_at(move, at),
                                         move->stream);
    }
  }
  return result == CUDA_SUCCESS ? driver->cuStreamSynchronize(move->stream) : result;
}

static rw_status perform(transfer move, int ordinal, CUresult (*direction)(const transfer *),
                         rw_error *error) {
  RW_TRY(rw_device_open(ordinal, &move.device, error));
  RW_TRY(rw_device_enter(&move.device, error));
  pinned_buffer *taken = NULL;
  rw_status status = take_buffer(move.device.driver, &taken, error);
  if (status == RW_OK) {
    move.chunks = taken->chunks;
    status = rw_driver_check(
        move.device.driver, direction(&move),
        direction == to_host ? "copying from the device" : "copying to the device", error);
    return_buffer(taken);
  }
  rw_device_leave(&move.device);
  return status;
}

/* `*ordinal` is -1 for host memory. */
static rw_status locate(const void *address, int *ordinal, rw_error *error) {
  const rw_driver *driver = NULL;
  RW_TRY(rw_driver_load(&driver, error));
  unsigned type = 0;
  CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  CUresult result = driver->cuPointerGetAttributes(RW_COUNT(wanted), wanted,
                                                   (void *[]){&type, ordinal}, (uintptr_t)address);
  *ordinal = type == CU_MEMORYTYPE_DEVICE ? *ordinal : -1;
  return rw_driver_check(driver, result, "looking a pointer up", error);
}

static rw_status download(rw_bytes segment, uint8_t *host, CUstream stream, rw_error *error) {
  int ordinal = -1;
  RW_TRY(locate(segment.data, &ordinal, error));
  if (ordinal < 0) {
    memcpy(host, segment.data, segment.size);
    return RW_OK;
  }
  transfer move = {
      .stream = stream, .host = host, .memory = (uintptr_t)segment.data, .size = segment.size};
  return perform(move, ordinal, to_host, error);
}

static rw_status allocate_like(const rw_bytes *segments, size_t count, rw_buffer **buffer,
                               rw_error *error) {
  if (count > RW_MAX_SEGMENTS) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "%zu segments are past the limit of %d: join some of them", count,
                   RW_MAX_SEGMENTS);
  }
  size_t *sizes = gpr_zalloc((count + 1) * sizeof *sizes);
  bool sound = true;
  for (size_t i = 0; i < count; i++) {
    sizes[i] = segments[i].size;
    sound &= sizes[i] <= 1024 * RW_GIB && (segments[i].data != NULL || sizes[i] == 0);
  }
  *buffer = sound ? rw_buffer_allocate(sizes, count) : NULL;
  free(sizes);
  if (!sound) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "a segment is NULL, or has more than 1 TiB");
  }
  return *buffer != NULL ? RW_OK
                         : rw_fail(error, RW_RESOURCE_EXHAUSTED,
                                   "out of host memory for the payload: send it in parts");
}

rw_status rw_cuda_download(const rw_bytes *segments, size_t count, struct CUstream_st *stream,
                           rw_buffer **buffer, rw_error *error) {
  rw_buffer *made = NULL;
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(allocate_like(segments, count, &made, error));
  rw_status status = RW_OK;
  for (size_t i = 0; i < count && status == RW_OK; i++) {
    if (segments[i].size > 0) {
      status = download(segments[i], rw_buffer_writable(made, i), stream, error);
    }
  }
  if (status != RW_OK) {
    rw_buffer_unref(made);
    return status;
  }
  *buffer = made;
  return RW_OK;
}

rw_status rw_cuda_upload(rw_bytes segment, void *destination, struct CUstream_st *stream,
                         rw_error *error) {
  int ordinal = -1;
  RW_TRY(rw_check_not_forked(error));
  if (segment.size == 0) {
    return RW_OK;
  }
  RW_TRY(locate(destination, &ordinal, error));
  if (ordinal < 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "the destination is not device memory: allocate it with cudaMalloc");
  }
  transfer move = {.stream = stream,
                   .host = (uint8_t *)segment.data,
                   .memory = (uintptr_t)destination,
                   .size = segment.size};
  return perform(move, ordinal, to_device, error);
}
