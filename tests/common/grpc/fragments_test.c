#include "common/grpc/fragments.h"

#include <criterion/criterion.h>
#include <string.h>

#include "common/grpc/slices.h"

static rw_parcel_state add(rw_parcel *parcel, const char *bytes, size_t limit) {
  grpc_byte_buffer *slices = rw_slices_create();
  rw_slices_append(slices, (rw_bytes){bytes, strlen(bytes)}, NULL);
  rw_parcel_state state = rw_parcel_add(parcel, slices, &(rw_parcel_terms){.limit = limit});
  grpc_byte_buffer_destroy(slices);
  return state;
}

/* A Part: "p", the whole's size, "z", the size of the data, the data. */
Test(parcel, parts_add_up_to_the_whole) {
  rw_parcel parcel = {0};
  cr_assert_eq(add(&parcel, "p\5z\2he", 5), RW_PARCEL_PARTIAL);
  cr_assert_eq(add(&parcel, "p\5z\3llo", 5), RW_PARCEL_WHOLE);
  cr_assert(rw_view_equals(parcel.bytes, "hello"));
  rw_parcel_clear(&parcel);
}

Test(parcel, one_past_the_limit_is_refused_unbuffered_and_so_is_a_part_that_does_not_fit) {
  rw_parcel parcel = {0};
  cr_assert_eq(add(&parcel, "p\6z\2he", 5), RW_PARCEL_REFUSED);
  cr_assert_null(parcel.arena);
  cr_assert_eq(add(&parcel, "p\5z\2he", 5), RW_PARCEL_PARTIAL);
  cr_assert_eq(add(&parcel, "p\5z\4llo!", 5), RW_PARCEL_REFUSED);
  cr_assert_eq(add(&parcel, "p\4z\2ll", 5), RW_PARCEL_REFUSED);
  cr_assert_eq(add(&parcel, "\22\1x", 5), RW_PARCEL_REFUSED);
  rw_parcel_clear(&parcel);
}
