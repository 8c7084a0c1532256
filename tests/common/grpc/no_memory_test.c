/* Sizes that a peer or a user chose, in a process that has too little address space for them. */
#include <criterion/criterion.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/grpc/message_fragments.h"
#include "common/grpc/slices.h"
#include "proto/coordinator.upb.h"

enum { ROOM = 8 << 20, LARGE = 16 << 20 };

static char large[LARGE];
static struct rlimit before;

static void limit_memory(void) {
  char pages[32] = "";
  FILE *sizes = fopen("/proc/self/statm", "r");
  cr_assert(sizes != NULL && fgets(pages, sizeof pages, sizes) != NULL && fclose(sizes) == 0);
  getrlimit(RLIMIT_AS, &before);
  rlim_t most = (strtoull(pages, NULL, 10) * (rlim_t)getpagesize()) + ROOM;
  cr_assert_eq(setrlimit(RLIMIT_AS, &(struct rlimit){most, before.rlim_max}), 0);
}

static void lift_limit(void) { setrlimit(RLIMIT_AS, &before); }

TestSuite(no_memory, .init = limit_memory, .fini = lift_limit);

static rw_fragments_state add_to_fragments(rw_bytes bytes) {
  rw_fragments fragments = {0};
  grpc_byte_buffer *slices = rw_slices_create();
  rw_slices_append(slices, bytes, NULL);
  rw_fragments_state state =
      rw_fragments_add(&fragments, slices, &(rw_fragments_options){.limit = INT32_MAX});
  grpc_byte_buffer_destroy(slices);
  rw_fragments_clear(&fragments);
  return state;
}

Test(no_memory, a_control_message_is_refused_whether_announced_or_whole) {
  static const char announces_a_gibibyte[] = "p\x80\x80\x80\x80\4z\1x";
  cr_assert_eq(add_to_fragments((rw_bytes){announces_a_gibibyte, sizeof announces_a_gibibyte - 1}),
               RW_FRAGMENTS_REJECTED);
  cr_assert_eq(add_to_fragments((rw_bytes){large, LARGE}), RW_FRAGMENTS_REJECTED);
}

Test(no_memory, a_failed_encoding_is_no_empty_message_and_leaves_the_arena_usable) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_Part *part = rankwire_v1_Part_new(arena);
  rankwire_v1_Part_set_data(part, (upb_StringView){large, LARGE});
  cr_assert_null(rw_message_try_encode(part, &rankwire__v1__Part_msg_init, arena));
  rankwire_v1_Part_set_data(part, rw_view("x"));
  rw_buffer *encoded = rw_message_try_encode(part, &rankwire__v1__Part_msg_init, arena);
  cr_assert_eq(rw_buffer_size(encoded), 3);
  rw_buffer_unref(encoded);
}

/* Each empty value takes two bytes encoded, and sixteen decoded. */
Test(no_memory, a_message_that_grows_in_decoding_is_an_error) {
  enum { VALUES_TAG = (4 << 3) | 2 };
  for (size_t i = 0; i < ROOM / 4; i += 2) {
    large[i] = VALUES_TAG;
  }
  upb_Arena *arena = rw_arena_create();
  cr_assert_eq(
      rw_message_try_decode((upb_StringView){large, ROOM / 4}, rankwire_v1_Response_new(arena),
                            &rankwire__v1__Response_msg_init, arena),
      RW_RESOURCE_EXHAUSTED);
  upb_Arena_Free(arena);
}
