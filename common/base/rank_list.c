/* Collecting and formatting the ranks that an error is about. */
#include "common/base/rank_list.h"

#include <stdio.h>

#include "common/base/error.h"
#include "common/base/memory.h"

void rw_rank_list_add(rw_rank_list *list, rw_rank rank) {
  if (list->count < RW_ERROR_RANKS) {
    list->ranks[list->count] = rank;
  }
  list->count++;
}

rw_rank_text rw_rank_list_format(const rw_rank_list *list) {
  rw_rank_text out;
  size_t shown = RW_MIN(list->count, (size_t)RW_ERROR_RANKS);
  size_t used = (size_t)snprintf(out.text, sizeof out.text, "rank%s", list->count == 1 ? "" : "s");
  for (size_t i = 0; i < shown; i++) {
    used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s %d", i > 0 ? "," : "",
                             list->ranks[i]);
  }
  if (shown < list->count) {
    (void)snprintf(out.text + used, sizeof out.text - used, " and %zu more", list->count - shown);
  }
  return out;
}

rw_status rw_rank_list_blame(const rw_rank_list *list, rw_error *error) {
  for (size_t i = 0; i < RW_MIN(list->count, (size_t)RW_ERROR_RANKS); i++) {
    rw_error_blame(error, list->ranks[i]);
  }
  return error->code;
}
