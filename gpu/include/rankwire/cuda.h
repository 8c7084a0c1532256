/* Device memory in requests and replies, staged through pinned memory.
 *
 * The driver, libcuda.so.1, is loaded on first use. Memory and streams must belong to a device's
 * primary context, as those of the CUDA runtime, PyTorch and Paddle do. A NULL stream is the legacy
 * default one. These functions leave the thread's current context as it was. */
#ifndef RANKWIRE_CUDA_H
#define RANKWIRE_CUDA_H

#include <rankwire/agent.h>

struct CUstream_st; /* cudaStream_t and CUstream point to one */

enum { RW_DEFAULT_DEVICE = -1 };

/* The ordinal that RW_DEFAULT_DEVICE stands for: the local rank, modulo the number of visible
 * devices; 0 if none is set. Paddle's FLAGS_selected_gpus wins over a launcher's local rank. */
RW_API RW_MUST_USE rw_status rw_cuda_default_device(rw_agent *agent, int *device, rw_error *error);

/* Makes a payload, which the caller owns, from `segments`. Those on the stream's device are read
 * after the work now queued on `stream`, and those in host memory as they are. All may be changed
 * once this returns. */
RW_API RW_MUST_USE rw_status rw_cuda_download(const rw_bytes *segments, size_t count,
                                              struct CUstream_st *stream, rw_buffer **buffer,
                                              rw_error *error);

/* Copies a received segment to device memory, after the work now queued on `stream`. Returns when
 * it is there, so any stream may then use it. */
RW_API RW_MUST_USE rw_status rw_cuda_upload(rw_bytes segment, void *destination,
                                            struct CUstream_st *stream, rw_error *error);

#endif
