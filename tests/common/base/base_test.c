#include <criterion/criterion.h>
#include <string.h>

#include "common/base/block_cache.h"
#include "common/base/buffer.h"
#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/rank_list.h"
#include "common/base/text.h"

Test(error, a_message_stays_one_line_of_text_whatever_a_peer_sent) {
  rw_error error;
  rw_fail(&error, RW_UNKNOWN, "%s", "a\nb\x1b[2J \xc3\xa9 \xff \xc2\x9b%n");
  cr_assert_str_eq(error.message, "a\\x0ab\\x1b[2J \xc3\xa9 \\xff \\xc2\\x9b%n");
}

Test(error, a_long_message_is_cut_between_characters) {
  char out[6];
  rw_text_clean(out, sizeof out, "\xe2\x82\xac\xe2\x82\xac");
  cr_assert_str_eq(out, "\xe2\x82\xac");
}

Test(error, adding_context_keeps_the_code_and_the_ranks) {
  rw_error error;
  rw_fail(&error, RW_WORKER_LOST, "gone");
  rw_error_blame(&error, 3);
  rw_error_prefix(&error, "step %d", 7);
  rw_error_append(&error, "; sorry");
  cr_assert_str_eq(error.message, "step 7: gone; sorry");
  cr_assert(error.code == RW_WORKER_LOST && error.rank_count == 1 && error.ranks[0] == 3);
}

Test(error, a_long_list_of_ranks_says_how_many_it_leaves_out) {
  rw_rank_list list = {0};
  rw_rank_list_add(&list, 3);
  rw_rank_text text = rw_rank_list_format(&list);
  cr_assert_str_eq(text.text, "rank 3");
  for (rw_rank rank = 1048476; rank < 1048576; rank++) {
    rw_rank_list_add(&list, rank);
  }
  text = rw_rank_list_format(&list);
  cr_assert(strstr(text.text, "ranks 3, 1048476, ") == text.text);
  cr_assert_not_null(strstr(text.text, "1048506 and 69 more"));
}

Test(names, hold_1_to_255_bytes_of_printable_utf8) {
  char name[257] = {0};
  memset(name, 'x', 255);
  cr_assert_eq(rw_name_check_string("worker", name, NULL), RW_OK);
  cr_assert_eq(rw_name_check_string("worker", "\xe5\xb7\xa5\xe4\xba\xba 1", NULL), RW_OK);
  name[255] = 'x';
  const char *bad[] = {name, "", NULL, "a\tb", "\xff"};
  for (size_t i = 0; i < sizeof bad / sizeof bad[0]; i++) {
    cr_assert_eq(rw_name_check_string("worker", bad[i], NULL), RW_INVALID_ARGUMENT, "case %zu", i);
  }
}

Test(clock, a_timeout_is_the_default_or_positive_or_endless) {
  rw_time span = 7;
  cr_assert(rw_timeout_resolve(0, &span, NULL) == RW_OK && span == 7);
  cr_assert(rw_timeout_resolve(0.25, &span, NULL) == RW_OK && span == RW_SECOND / 4);
  cr_assert(rw_timeout_resolve(1e300, &span, NULL) == RW_OK && rw_after(span) == RW_NEVER);
  cr_assert_eq(rw_timeout_resolve(-1, &span, NULL), RW_INVALID_ARGUMENT);
  cr_assert_eq(rw_timeout_resolve(__builtin_nan(""), &span, NULL), RW_INVALID_ARGUMENT);
}

static void count_release(void *count) { ++*(int *)count; }

Test(buffer, wrapped_memory_is_released_once_with_the_last_reference) {
  int releases = 0;
  rw_bytes segments[] = {{"ab", 2}, {NULL, 0}, {"cde", 3}};
  rw_buffer *buffer = rw_buffer_wrap(segments, 3, count_release, &releases);
  cr_assert(rw_buffer_size(buffer) == 5 && rw_buffer_count(buffer) == 3);
  cr_assert_eq(rw_buffer_segment(buffer, 2).data, segments[2].data);
  rw_buffer_unref(rw_buffer_ref(buffer));
  cr_assert_eq(releases, 0);
  rw_buffer_unref(buffer);
  cr_assert_eq(releases, 1);
}

Test(buffer, an_extracted_segment_keeps_the_rest_only_if_it_is_much_of_it) {
  static const char bytes[100] = "abc";
  int releases = 0;
  rw_buffer *whole =
      rw_buffer_wrap((rw_bytes[]){{bytes, 3}, {bytes, 100}}, 2, count_release, &releases);
  rw_buffer *small = rw_buffer_extract(whole, 0);
  rw_buffer *large = rw_buffer_extract(whole, 1);
  rw_buffer_unref(whole);
  cr_assert(releases == 0 && rw_buffer_segment(large, 0).data == bytes);
  rw_buffer_unref(large);
  cr_assert(releases == 1 && memcmp(rw_buffer_segment(small, 0).data, "abc", 3) == 0);
  rw_buffer_unref(small);
}

Test(buffer, the_segments_of_a_large_allocation_are_extracted_without_a_copy) {
  rw_buffer *whole = rw_buffer_allocate((size_t[]){200000, 4000000}, 2);
  rw_buffer *part = rw_buffer_extract(whole, 0);
  cr_assert_eq(rw_buffer_segment(part, 0).data, rw_buffer_segment(whole, 0).data);
  rw_buffer_unref(whole);
  memset(rw_buffer_writable(part, 0), 1, rw_buffer_size(part));
  rw_buffer_unref(part);
}

Test(buffer, a_size_that_cannot_be_had_gives_null) {
  cr_assert_null(rw_buffer_allocate(&(size_t){SIZE_MAX - 8}, 1));
  cr_assert_null(rw_buffer_allocate(&(size_t){(size_t)1 << 60U}, 1));
}

Test(buffer, a_large_block_is_reused_only_while_the_cache_is_enabled) {
  rw_block_cache_enable(true);
  char *block = rw_block_take(1000000);
  block[0] = 'x';
  rw_block_give(block);
  block = rw_block_take(900000);
  cr_assert_eq(block[0], 'x');
  rw_block_give(block);
  rw_block_cache_enable(false);
  block = rw_block_take(900000);
  cr_assert_eq(block[0], '\0');
  rw_block_give(block);
}
