#include <criterion/criterion.h>

#include "common/link/frame_writer.h"

static bool out_of_memory;
static int aborts;

/* The linker sends calls of rw_buffer_wrap here (--wrap). */
// NOLINTBEGIN(bugprone-reserved-identifier,misc-use-internal-linkage)
typedef rw_buffer *wrap_fn(const rw_bytes *, size_t, rw_release_fn, void *);
wrap_fn __real_rw_buffer_wrap, __wrap_rw_buffer_wrap;

rw_buffer *__wrap_rw_buffer_wrap(const rw_bytes *segments, size_t count, rw_release_fn release,
                                 void *context) {
  return out_of_memory ? NULL : __real_rw_buffer_wrap(segments, count, release, context);
}
// NOLINTEND(bugprone-reserved-identifier,misc-use-internal-linkage)

static void count_abort(rw_transport *transport) {
  (void)transport;
  aborts++;
}

Test(writer, frames_that_are_lost_end_the_connection_and_nothing_follows_them) {
  static const char zeros[1 << 20];
  rw_transport transport = {.methods = &(rw_transport_methods){.abort = count_abort}};
  rw_writer writer;
  rw_writer_init(&writer);
  writer.transport = &transport;
  rw_buffer *payload = rw_buffer_copy(zeros, sizeof zeros);
  rw_writer_message(&writer, &(rw_envelope){.kind = RW_FRAME_REQUEST, .function = "f"}, payload);
  rw_buffer_unref(payload);
  rw_batch batch;
  out_of_memory = true;
  cr_assert_not(rw_writer_take(&writer, &batch));
  out_of_memory = false;
  cr_assert_not(rw_writer_take(&writer, &batch));
  cr_assert_eq(aborts, 1);
  rw_writer_clear(&writer);
}
