/* rw_map, against an array. */
#include "common/base/map.h"

#include <criterion/criterion.h>
#include <stdlib.h>

Test(map, agrees_with_an_array_through_random_changes) {
  static char values[256];
  void *expected[64] = {0};
  rw_map map = {0};
  unsigned seed = 1;
  for (int step = 0; step < 5000; step++) {
    uint64_t id = (uint64_t)rand_r(&seed) % 64;
    cr_assert_eq(rw_map_get(&map, RW_ID_KEY(id << 40U)), expected[id]);
    expected[id] = rand_r(&seed) % 3 == 0 ? NULL : &values[step % 256];
    if (expected[id] == NULL) {
      rw_map_remove(&map, RW_ID_KEY(id << 40U));
    } else {
      rw_map_put(&map, RW_ID_KEY(id << 40U), expected[id]);
    }
  }
  rw_map_clear(&map);
}

Test(map, copies_its_keys_and_tells_a_prefix_from_the_whole) {
  char key[] = "ab";
  rw_map map = {0};
  rw_map_put(&map, RW_TEXT_KEY(key), &key[0]);
  rw_map_put(&map, RW_TEXT_KEY(""), &key[1]);
  key[0] = 'x';
  cr_assert_eq(rw_map_get(&map, RW_TEXT_KEY("ab")), &key[0]);
  cr_assert_eq(rw_map_get(&map, (rw_key){NULL, 0}), &key[1]);
  cr_assert_null(rw_map_get(&map, RW_TEXT_KEY("a")));
  rw_map_clear(&map);
  cr_assert_null(rw_map_get(&map, RW_TEXT_KEY("ab")));
}
