/* Builds the "missing ranks" message of a wait that timed out. */
#include "coordinator/core/missing_ranks.h"

#include "common/base/error.h"

void rw_missing_ranks_add(rw_missing_ranks *absent, rw_rank rank, uint64_t withdrew) {
  rw_rank_list_add(withdrew > absent->since ? &absent->gave_up : &absent->missing, rank);
}

void rw_missing_ranks_describe(const rw_missing_ranks *absent, int32_t expected, const char *verb,
                               rw_error *error) {
  bool all_came = absent->missing.count == 0;
  const rw_rank_list *blamed = all_came ? &absent->gave_up : &absent->missing;
  rw_fail(error, RW_DEADLINE_EXCEEDED, "%zu of %d workers %s; missing %s%s",
          (size_t)expected - blamed->count, expected, verb, rw_rank_list_format(blamed).text,
          all_came ? ", which came and timed out" : "");
  rw_rank_list_blame(blamed, error);
}

bool rw_memo_holds(rw_memo *memo, int64_t subject, int32_t ranks, rw_time now) {
  enum { LARGE_JOB = 256 };
  bool holds = ranks > LARGE_JOB && memo->subject == subject && memo->at == now;
  memo->subject = subject;
  memo->at = now;
  return holds;
}
