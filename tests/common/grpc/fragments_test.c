#include <criterion/criterion.h>
#include <string.h>

#include "common/grpc/message_fragments.h"
#include "common/grpc/slices.h"

static rw_fragments_state add(rw_fragments *fragments, const char *bytes, size_t limit) {
  grpc_byte_buffer *slices = rw_slices_create();
  rw_slices_append(slices, (rw_bytes){bytes, strlen(bytes)}, NULL);
  rw_fragments_state state =
      rw_fragments_add(fragments, slices, &(rw_fragments_options){.limit = limit});
  grpc_byte_buffer_destroy(slices);
  return state;
}

/* A Part: "p", the whole's size, "z", the size of the data, the data. */
Test(fragments, parts_add_up_to_the_whole) {
  rw_fragments fragments = {0};
  cr_assert_eq(add(&fragments, "p\5z\2he", 5), RW_FRAGMENTS_PARTIAL);
  cr_assert_eq(add(&fragments, "p\5z\3llo", 5), RW_FRAGMENTS_WHOLE);
  cr_assert(rw_view_equals(fragments.bytes, "hello"));
  rw_fragments_clear(&fragments);
}

Test(fragments, one_past_the_limit_is_refused_unbuffered_and_so_is_a_part_that_does_not_fit) {
  rw_fragments fragments = {0};
  cr_assert_eq(add(&fragments, "p\6z\2he", 5), RW_FRAGMENTS_REJECTED);
  cr_assert_null(fragments.arena);
  cr_assert_eq(add(&fragments, "p\5z\2he", 5), RW_FRAGMENTS_PARTIAL);
  cr_assert_eq(add(&fragments, "p\5z\4llo!", 5), RW_FRAGMENTS_REJECTED);
  cr_assert_eq(add(&fragments, "p\4z\2ll", 5), RW_FRAGMENTS_REJECTED);
  cr_assert_eq(add(&fragments, "\22\1x", 5), RW_FRAGMENTS_REJECTED);
  rw_fragments_clear(&fragments);
}
