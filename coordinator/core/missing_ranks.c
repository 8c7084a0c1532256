/* Builds the "missing ranks" message of a wait that timed out. */
#include "coordinator/core/missing_ranks.h"

#include "common/base/error.h"
#include "common/base/text.h"

void rw_missing_ranks_add(rw_missing_ranks *absent, rw_rank rank, const char *name,
                          uint64_t withdrew) {
  if (rank != RW_NO_RANK) {
    rw_rank_list_add(withdrew > absent->since ? &absent->gave_up : &absent->missing, rank);
  } else if (absent->unranked++ == 0) {
    rw_text_copy(absent->name, sizeof absent->name, name);
  }
}

void rw_missing_ranks_describe(const rw_missing_ranks *absent, int32_t expected, const char *verb,
                               rw_error *error) {
  bool all_came = absent->missing.count + absent->unranked == 0;
  const rw_rank_list *blamed = all_came ? &absent->gave_up : &absent->missing;
  rw_fail(error, RW_DEADLINE_EXCEEDED, "%zu of %d workers %s; missing %s%s",
          (size_t)expected - blamed->count - absent->unranked, expected, verb,
          blamed->count > 0 ? rw_rank_list_format(blamed).text : "",
          all_came ? ", which came and timed out" : "");
  if (absent->unranked > 0) {
    rw_fail(error, error->code, "%s%s\"%s\"%s", error->message, blamed->count > 0 ? ", and " : "",
            absent->name, absent->unranked > 1 ? " and other newcomers" : "");
  }
  rw_rank_list_blame(blamed, error);
}

bool rw_memo_holds(rw_memo *memo, int64_t subject, int32_t ranks, rw_time now) {
  enum { LARGE_JOB = 256 };
  bool holds = ranks > LARGE_JOB && memo->subject == subject && memo->at == now;
  memo->subject = subject;
  memo->at = now;
  return holds;
}
