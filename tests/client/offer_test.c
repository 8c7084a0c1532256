/* Which offers of shared memory a server takes. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/protobuf.h"
#include "common/grpc/methods.h"
#include "common/transport/shm/doorbell.h"
#include "common/transport/shm/segment.h"
#include "proto/peer.upb.h"
#include "tests/client/pair.h"
#include "tests/support/transport.h"

static rw_shm_segment *segment;
static rw_region doorbell;

static void set_up(void) {
  start_server(test_options());
  ASSERT_OK(rw_shm_open(NULL, &segment, &error));
  ASSERT_OK(rw_region_create(&doorbell, RW_DOORBELL_SIZE, &error));
}

static void tear_down(void) {
  stop_pair();
  rw_shm_close(segment);
  rw_region_close(&doorbell);
}

TestSuite(offer, .init = set_up, .fini = tear_down);

static void set_region(rankwire_v1_Region *region, rw_region_name name) {
  rankwire_v1_Region_set_process(region, name.process);
  rankwire_v1_Region_set_descriptor(region, name.descriptor);
  rankwire_v1_Region_set_nonce(region, name.nonce);
}

static bool record_first(void *size, const grpc_byte_buffer *message) {
  if (message != NULL && *(size_t *)size == SIZE_MAX) {
    *(size_t *)size = message->data.raw.slice_buffer.length;
    sem_post(&entered);
  }
  return true;
}

static void signal_end(void *context, rw_status code, const char *details) {
  (void)context;
  (void)code;
  (void)details;
  sem_post(&released);
}

/* A server that declines sends its credit, which takes two frames. */
static bool is_taken(rw_role role, rw_region_name segment_name, rw_region_name doorbell_name) {
  static const rw_stream_events events = {.received = record_first, .closed = signal_end};
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_PeerHello *hello = rankwire_v1_PeerHello_new(arena);
  set_region(rankwire_v1_PeerHello_mutable_segment(hello, arena), segment_name);
  set_region(rankwire_v1_PeerHello_mutable_doorbell(hello, arena), doorbell_name);
  rw_buffer *encoded = rw_message_encode(hello, &rankwire__v1__PeerHello_msg_init, arena);
  rw_runtime *runtime = NULL;
  rw_stream *stream = dial_server(role, rw_buffer_segment(encoded, 0), &runtime);
  size_t size = SIZE_MAX;
  rw_stream_start(stream, &events, &size);
  await(&entered);
  rw_stream_cancel(stream);
  await(&released);
  rw_stream_release(stream);
  rw_runtime_destroy(runtime);
  rw_buffer_unref(encoded);
  return size < 32;
}

Test(offer, is_taken_from_a_worker_and_never_from_a_client) {
  cr_assert_not(is_taken(RW_ROLE_CLIENT, segment->region.name, doorbell.name));
  cr_assert(is_taken(RW_ROLE_WORKER, segment->region.name, doorbell.name));
}

Test(offer, is_not_made_by_a_client) {
  rw_options options = test_options();
  start_client_as(RW_ROLE_CLIENT, options, rw_server_address(server));
  round_trip();
  cr_assert_eq(transport_count_segments(getpid()), 1, "only the test's own should be mapped");
}

Test(offer, that_names_anything_else_is_declined) {
  rw_region_name real = segment->region.name;
  char label[32];
  (void)snprintf(label, sizeof label, "rankwire-%016" PRIx64, real.nonce);
  int unsealed = memfd_create(label, MFD_CLOEXEC);
  int file = open(getenv("TEST_TMPDIR"), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  int ends[2];
  cr_assert_eq(ftruncate(unsealed, (off_t)segment->region.size), 0);
  cr_assert_eq(ftruncate(file, (off_t)segment->region.size), 0);
  cr_assert_eq(pipe2(ends, O_CLOEXEC), 0);
  const rw_region_name others[] = {
      {real.process, file, real.nonce},
      {real.process, ends[0], real.nonce},
      {real.process, unsealed, real.nonce},
      {real.process, real.descriptor, real.nonce + 1},
      {real.process, -1, real.nonce},
      {-1, real.descriptor, real.nonce},
      doorbell.name,
  };
  for (size_t i = 0; i < RW_COUNT(others); i++) {
    cr_assert_not(is_taken(RW_ROLE_WORKER, others[i], doorbell.name), "case %zu", i);
  }
  cr_assert_not(is_taken(RW_ROLE_WORKER, real, real));
  cr_assert_eq(transport_count_segments(getpid()), 1, "only the test's own should be mapped");
}
