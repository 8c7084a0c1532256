/* The table of calls by id, against an array. */
#include "common/base/id_table.h"

#include <criterion/criterion.h>
#include <stdbool.h>
#include <stdlib.h>

Test(id_table, finds_what_it_holds_through_growth_and_removals) {
  enum { COUNT = 3000 };
  static rw_id_entry entries[COUNT];
  static bool held[COUNT];
  rw_id_table table = {0};
  unsigned seed = 1;
  size_t count = 0;
  size_t wrong = 0;
  for (int step = 0; step < 20 * COUNT; step++) {
    size_t i = (size_t)rand_r(&seed) % COUNT;
    entries[i].id = i % 2 == 0 ? i : (uint64_t)i << 52U;
    wrong += rw_id_table_find(&table, entries[i].id) != (held[i] ? &entries[i] : NULL);
    if (held[i]) {
      rw_id_table_remove(&table, &entries[i]);
    } else {
      rw_id_table_insert(&table, &entries[i]);
    }
    count = held[i] ? count - 1 : count + 1;
    held[i] = !held[i];
  }
  cr_assert_eq(wrong, 0);
  cr_assert_eq(table.count, count);
  for (size_t i = 0; i < COUNT; i++) {
    if (held[i]) {
      rw_id_table_remove(&table, &entries[i]);
    }
  }
  rw_id_table_free(&table);
}
