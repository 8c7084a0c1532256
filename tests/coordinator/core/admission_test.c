/* Who gets a name that two workers claim. */
#include <criterion/criterion.h>
#include <string.h>

#include "tests/coordinator/core/fixture.h"

Test(admission, the_host_keeps_its_name_from_a_worker_that_comes_first) {
  fixture *on = fixture_create_hosted(2, 3, "a");
  int32_t twin = fixture_start(on, (fake_worker){.name = "a", .rank = 1, .may_be_refused = true});
  cr_assert(strstr(on->workers[twin].refusal.message, "\"a\", which rank 0 has already") != NULL);
  fixture_start(on, (fake_worker){.name = "a", .rank = 0});
  fixture_start(on, (fake_worker){.name = "b", .rank = 1});
  cr_assert_eq(rw_job_generation(on->job), 1);
  fixture_destroy(on);
}
