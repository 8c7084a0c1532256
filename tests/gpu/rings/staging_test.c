/* Copies between payloads and device memory, on the test double of the driver. */
#include <criterion/criterion.h>
#include <pthread.h>
#include <rankwire/rankwire.h>
#include <string.h>

#include "tests/doubles/doubles.h"

enum { CHUNK = 4 << 20, LARGEST = (3 * CHUNK) + 5 };

static unsigned char noise[LARGEST];
static rw_error error;
static CUstream stream;

static void enter(int device) {
  CUcontext context = NULL;
  cr_assert(cuDevicePrimaryCtxRetain(&context, device) == CUDA_SUCCESS &&
            cuCtxPushCurrent(context) == CUDA_SUCCESS);
}

static void start(void) {
  uint32_t state = 1;
  for (size_t i = 0; i < sizeof noise; i++) {
    state = (state * 1664525U) + 1013904223U;
    noise[i] = (unsigned char)(state >> 24);
  }
  cr_assert_eq(cuInit(0), CUDA_SUCCESS);
  enter(1);
  cr_assert_eq(cuStreamCreate(&stream, 0), CUDA_SUCCESS);
  cuCtxPopCurrent(NULL);
}

static void finish(void) { cuStreamDestroy(stream); }

TestSuite(staging, .init = start, .fini = finish);

static void *device_memory(size_t size) {
  CUdeviceptr memory = 0;
  enter(1);
  cr_assert_eq(cuMemAlloc(&memory, size), CUDA_SUCCESS);
  cuCtxPopCurrent(NULL);
  return (void *)memory;  // NOLINT(performance-no-int-to-ptr): the driver's are integers.
}

static unsigned char *contents(const void *memory) {
  return cuda_double_memory((CUdeviceptr)memory, 1);
}

static bool holds(const rw_buffer *buffer, size_t index, const void *bytes, size_t size) {
  rw_bytes segment = rw_buffer_segment(buffer, index);
  return segment.size == size && memcmp(segment.data, bytes, size) == 0;
}

Test(staging, every_size_arrives_whole_and_touches_nothing_beyond) {
  static const size_t sizes[] = {0, 1, CHUNK - 1, CHUNK, CHUNK + 1, (size_t)2 * CHUNK, LARGEST};
  for (size_t i = 0; i < sizeof sizes / sizeof sizes[0]; i++) {
    size_t size = sizes[i];
    char *memory = device_memory(size + 2);
    CUstream used = i % 2 == 0 ? stream : NULL;
    cr_assert_eq(rw_cuda_upload((rw_bytes){noise, size}, memory + 1, used, &error), RW_OK, "%s",
                 error.message);
    const unsigned char *arrived = contents(memory);
    cr_assert(arrived[0] == 0 && arrived[size + 1] == 0 && memcmp(arrived + 1, noise, size) == 0);
    rw_buffer *buffer = NULL;
    cr_assert_eq(rw_cuda_download(&(rw_bytes){memory + 1, size}, 1, used, &buffer, &error), RW_OK,
                 "%s", error.message);
    cr_assert(rw_buffer_count(buffer) == 1 && holds(buffer, 0, noise, size), "%zu bytes", size);
    rw_buffer_unref(buffer);
  }
}

static bool write_late(void *bytes) {
  memcpy(bytes, "late", sizeof "late");
  return true;
}

Test(staging, a_download_follows_the_work_on_its_stream) {
  void *memory = device_memory(8);
  cuda_double_enqueue(stream, write_late, contents(memory));
  rw_buffer *buffer = NULL;
  cr_assert_eq(rw_cuda_download(&(rw_bytes){memory, 4}, 1, stream, &buffer, &error), RW_OK);
  cr_assert(holds(buffer, 0, "late", 4));
  rw_buffer_unref(buffer);
}

Test(staging, an_upload_follows_the_work_on_its_stream) {
  void *memory = device_memory(8);
  cuda_double_enqueue(stream, write_late, contents(memory));
  cr_assert_eq(rw_cuda_upload((rw_bytes){"ne", 2}, memory, stream, &error), RW_OK);
  cr_assert_str_eq((const char *)contents(memory), "nete");
}

Test(staging, host_and_device_segments_mix_and_may_change_afterwards) {
  char host[] = "host";
  char *memory = device_memory(CHUNK + 9);
  memcpy(contents(memory), noise, CHUNK + 9);
  rw_bytes segments[] = {{memory, 3}, {host, 4}, {NULL, 0}, {memory + 3, CHUNK + 6}, {memory, 1}};
  rw_buffer *buffer = NULL;
  cr_assert_eq(rw_cuda_download(segments, 5, stream, &buffer, &error), RW_OK, "%s", error.message);
  host[0] = 'm';
  memset(contents(memory), 0, CHUNK + 9);
  cr_assert_eq(rw_buffer_count(buffer), 5);
  cr_assert(holds(buffer, 0, noise, 3) && holds(buffer, 1, "host", 4) && holds(buffer, 2, "", 0) &&
            holds(buffer, 3, noise + 3, CHUNK + 6) && holds(buffer, 4, noise, 1));
  rw_buffer_unref(buffer);
}

Test(staging, a_host_destination_is_refused) {
  char host[4] = "abc";
  cr_assert_eq(rw_cuda_upload((rw_bytes){"xyz", 3}, host, stream, &error), RW_INVALID_ARGUMENT);
  cr_assert_not_null(strstr(error.message, "device"), "%s", error.message);
  cr_assert_str_eq(host, "abc");
}

Test(staging, a_copy_past_the_end_of_device_memory_is_an_error) {
  void *memory = device_memory(4);
  rw_buffer *buffer = NULL;
  cr_assert_neq(rw_cuda_upload((rw_bytes){noise, 5}, memory, stream, &error), RW_OK);
  cr_assert_neq(rw_cuda_download(&(rw_bytes){memory, 5}, 1, stream, &buffer, &error), RW_OK);
  cr_assert_eq(cuda_double_current_device(), -1);
}

Test(staging, the_threads_context_stays_as_it_was) {
  void *memory = device_memory(4);
  enter(0);
  rw_buffer *buffer = NULL;
  cr_assert_eq(rw_cuda_upload((rw_bytes){noise, 4}, memory, stream, &error), RW_OK);
  cr_assert_eq(rw_cuda_download(&(rw_bytes){memory, 4}, 1, stream, &buffer, &error), RW_OK);
  rw_buffer_unref(buffer);
  cr_assert_eq(cuda_double_current_device(), 0);
  cuCtxPopCurrent(NULL);
  cr_assert_eq(cuda_double_current_device(), -1);
}

typedef struct round_trip {
  pthread_t thread;
  rw_bytes sent;
  void *memory;
  rw_buffer *received;
} round_trip;

static void *run_round_trip(void *context) {
  round_trip *trip = context;
  rw_bytes on_device = {trip->memory, trip->sent.size};
  bool done = rw_cuda_upload(trip->sent, trip->memory, stream, NULL) == RW_OK &&
              rw_cuda_download(&on_device, 1, stream, &trip->received, NULL) == RW_OK;
  return done ? trip : NULL;
}

Test(staging, threads_do_not_share_pinned_memory) {
  round_trip trips[6];
  for (size_t i = 0; i < 6; i++) {
    trips[i] = (round_trip){.sent = {noise + i, CHUNK + i}, .memory = device_memory(CHUNK + i)};
    cr_assert_eq(pthread_create(&trips[i].thread, NULL, run_round_trip, &trips[i]), 0);
  }
  for (size_t i = 0; i < 6; i++) {
    void *done = NULL;
    pthread_join(trips[i].thread, &done);
    cr_assert(done != NULL && holds(trips[i].received, 0, noise + i, CHUNK + i));
    rw_buffer_unref(trips[i].received);
  }
}
