/* Publishing and fetching through the C API, and the collectives that carry their values so. */
#include <stdio.h>

#include "tests/agent/coordination/team.h"

enum { LARGE = (1 << 20) + 4097 };

TestSuite(snapshot, .fini = team_destroy);

/* `number` is the version that it has, and `generation` gets the new one. */
static rw_status do_fetch(task *self) {
  return rw_agent_fetch(self->agent, self->name, (uint64_t)self->number, self->timeout,
                        &self->generation, &self->result, &self->error);
}

static void publish(int member, const char *name, rw_buffer *value, uint64_t expected) {
  uint64_t version = 0;
  ASSERT_OK(rw_agent_publish(agents[member], name, value, &version, &error));
  cr_assert_eq(version, expected);
}

static void assert_same(const rw_buffer *got, const rw_buffer *sent) {
  cr_assert_eq(rw_buffer_count(got), rw_buffer_count(sent));
  for (size_t i = 0; i < rw_buffer_count(sent); i++) {
    rw_bytes segment = rw_buffer_segment(got, i);
    cr_assert(same_bytes(segment, rw_buffer_segment(sent, i)), "segment %zu differs", i);
    cr_assert(segment.size == 0 || (uintptr_t)segment.data % 64 == 0, "segment %zu is not aligned",
              i);
  }
}

static void assert_fetched(task *fetch, uint64_t version, const rw_buffer *sent) {
  ASSERT_OK(finish(fetch));
  cr_assert_eq(fetch->generation, version);
  assert_same(fetch->result, sent);
}

/* The members' mappings of images of 1 to 8 MiB. No other shared memory has such a size. */
static int count_images(void) {
  int count = 0;
  char line[512];
  FILE *maps = fopen("/proc/self/maps", "re");
  cr_assert_not_null(maps);
  while (fgets(line, sizeof line, maps) != NULL) {
    char *end = NULL;
    unsigned long start = strtoul(line, &end, 16);
    unsigned long size = strtoul(end + 1, NULL, 16) - start;
    count += strstr(line, "/memfd:rankwire-") != NULL && size > (1 << 20) && size < (8 << 20);
  }
  (void)fclose(maps);
  return count;
}

Test(snapshot, a_value_keeps_its_segments_whatever_their_sizes) {
  team_start(3, team_options());
  const size_t sizes[] = {1, 0, 63, (128 << 10) - 1, 128 << 10, LARGE, 0, 256 << 10, 65};
  const uint8_t *bytes = rw_buffer_segment(noise(LARGE + RW_COUNT(sizes), 1), 0).data;
  rw_bytes *segments = calloc(RW_MAX_SEGMENTS, sizeof *segments);
  for (size_t i = 0; i < RW_MAX_SEGMENTS; i++) {
    segments[i] = (rw_bytes){bytes + i, i < RW_COUNT(sizes) ? sizes[i] : i % 3};
  }
  rw_buffer *values[] = {rw_buffer_wrap(segments, RW_COUNT(sizes), NULL, NULL), NULL,
                         rw_buffer_copy("", 0),
                         rw_buffer_wrap(segments, RW_MAX_SEGMENTS, NULL, NULL),
                         rw_buffer_wrap(segments + 1, 5, NULL, NULL)};
  free(segments);
  for (int i = 0; i < (int)RW_COUNT(values); i++) {
    task *waiting[] = {BEGIN(1, do_fetch, "w", .number = i), BEGIN(2, do_fetch, "w", .number = i)};
    publish(0, "w", values[i], (uint64_t)i + 1);
    assert_fetched(waiting[0], (uint64_t)i + 1, values[i]);
    assert_fetched(waiting[1], (uint64_t)i + 1, values[i]);
    assert_fetched(BEGIN(0, do_fetch, "w"), (uint64_t)i + 1, values[i]);
    rw_buffer_unref(values[i]);
  }
  ALL(do_shutdown);
}

Test(snapshot, a_fetched_value_is_the_callers_own_and_outlasts_later_versions_and_the_agent) {
  team_start(3, team_options());
  rw_buffer *first = noise(LARGE, 1);
  rw_buffer *changed = noise(LARGE, 1);
  publish(0, "w", changed, 1);
  ((uint8_t *)rw_buffer_segment(changed, 0).data)[LARGE / 2]++;
  task *kept = BEGIN(1, do_fetch, "w");
  assert_fetched(kept, 1, first);
  for (int member = 0; member < 3; member++) {
    task *overwritten = BEGIN(member, do_fetch, "w");
    assert_fetched(overwritten, 1, first);
    memset((void *)rw_buffer_segment(overwritten->result, 0).data, 0, LARGE);
  }
  for (uint64_t version = 2; version < 7; version++) {
    ((uint8_t *)rw_buffer_segment(changed, 0).data)[version * 150000]++;
    publish(version == 5 ? 2 : 0, "w", changed, version);
    assert_fetched(BEGIN(1, do_fetch, "w"), version, changed);
  }
  assert_fetched(BEGIN(2, do_fetch, "w"), 6, changed);
  member_destroy(1);
  assert_same(kept->result, first);
}

Test(snapshot, outputs_may_be_null_and_bad_arguments_are_refused) {
  team_start(2, team_options());
  ASSERT_OK(rw_agent_publish(agents[0], "w", buffer_of("value"), NULL, NULL));
  ASSERT_OK(rw_agent_fetch(agents[1], "w", 0, RW_NO_TIMEOUT, NULL, NULL, NULL));
  cr_assert_eq(rw_agent_fetch(agents[1], "w", 1, BRIEF, NULL, NULL, NULL), RW_DEADLINE_EXCEEDED);
  cr_assert_eq(rw_agent_unpublish(agents[1], "never", NULL), RW_NOT_FOUND);
  ASSERT_FAILS(RUN(1, do_fetch, "never", BRIEF), RW_DEADLINE_EXCEEDED,
               "nobody published \"never\"");
  ASSERT_FAILS(RUN(1, do_fetch, "w", NAN), RW_INVALID_ARGUMENT, "timeout");
  const char *bad[][2] = {
      {NULL, "1 to 255"},        {"", "1 to 255"},  {text("%256s", ""), "1 to 255"},
      {"two\nlines", "control"}, {"\xff", "UTF-8"}, {"rankwire.x", "reserved"}};
  for (size_t i = 0; i < RW_COUNT(bad); i++) {
    ASSERT_FAILS(rw_agent_publish(agents[0], bad[i][0], NULL, NULL, &error), RW_INVALID_ARGUMENT,
                 bad[i][1]);
    ASSERT_FAILS(RUN(0, do_fetch, bad[i][0]), RW_INVALID_ARGUMENT, bad[i][1]);
    ASSERT_FAILS(rw_agent_unpublish(agents[0], bad[i][0], &error), RW_INVALID_ARGUMENT, bad[i][1]);
  }
  const char *longest = text("%253sé", "%s\"");
  publish(1, longest, buffer_of("value"), 1);
  assert_fetched(BEGIN(0, do_fetch, longest), 1, buffer_of("value"));
  ALL(do_shutdown);
  cr_assert_eq(rw_agent_publish(agents[1], "w", NULL, NULL, &error), RW_FAILED_PRECONDITION, "%s",
               error.message);
  cr_assert_eq(RUN(1, do_fetch, "w"), RW_FAILED_PRECONDITION, "%s", error.message);
  cr_assert_eq(rw_agent_unpublish(agents[1], "w", &error), RW_FAILED_PRECONDITION, "%s",
               error.message);
}

Test(snapshot, unpublishing_frees_every_copy_and_the_numbers_go_on) {
  team_start(2, team_options());
  int images = count_images();
  rw_buffer *value = noise(LARGE, 1);
  for (uint64_t version = 1; version < 4; version++) {
    publish(0, "w", value, version);
    ASSERT_OK(rw_agent_fetch(agents[1], "w", 0, RW_DEFAULT_TIMEOUT, NULL, NULL, &error));
  }
  cr_assert_gt(count_images(), images);
  ASSERT_OK(rw_agent_unpublish(agents[1], "w", &error));
  WAIT_UNTIL(count_images() == images, "the copies to be freed") {}
  ASSERT_OK(rw_agent_unpublish(agents[0], "w", &error));
  task *waiting = BEGIN(0, do_fetch, "w");
  await_waiting(waiting);
  publish(1, "w", value, 4);
  assert_fetched(waiting, 4, value);
}

Test(snapshot, a_version_outlives_its_publisher_and_a_regroup_while_a_live_worker_holds_it) {
  team_start(4, team_options());
  rw_buffer *value = noise(LARGE, 1);
  publish(1, "held", value, 1);
  publish(1, "lost", value, 1);
  publish(2, "left", value, 1);
  assert_fetched(BEGIN(2, do_fetch, "held"), 1, value);
  member_destroy(1);
  assert_fetched(BEGIN(3, do_fetch, "held"), 1, value);
  ASSERT_FAILS(RUN(3, do_fetch, "lost"), RW_WORKER_LOST, "its publisher \"worker1\" is lost");
  ASSERT_RANKS("1");
  ASSERT_OK(RUN(2, do_leave));
  member_destroy(2);
  ALL(do_regroup);
  assert_fetched(BEGIN(0, do_fetch, "held"), 1, value);
  ASSERT_FAILS(RUN(0, do_fetch, "left"), RW_UNAVAILABLE, "\"worker2\" has left");
  ASSERT_FAILS(RUN(0, do_fetch, "lost"), RW_WORKER_LOST, "newer_than=1");
  ASSERT_RANKS("");
  publish(3, "lost", value, 2);
  assert_fetched(BEGIN(0, do_fetch, "lost"), 2, value);
}

/* Fetches each version until it has the one in `number`. Each is filled with its own number. */
static rw_status do_follow(task *self) {
  for (uint64_t version = 0; version < (uint64_t)self->number;) {
    rw_buffer *value = NULL;
    rw_status status = rw_agent_fetch(self->agent, "w", version, RW_DEFAULT_TIMEOUT, &version,
                                      &value, &self->error);
    if (status != RW_OK) {
      return status;
    }
    rw_bytes got = rw_buffer_segment(value, 0);
    const uint8_t *bytes = got.data;
    bool whole =
        got.size == LARGE && bytes[0] == version && memcmp(bytes, bytes + 1, LARGE - 1) == 0;
    rw_buffer_unref(value);
    if (!whole) {
      return RW_DATA_LOSS;
    }
    atomic_store((_Atomic uint64_t *)self->context, version);
  }
  return RW_OK;
}

static void publish_filled(int member, rw_buffer *value, uint64_t version) {
  memset((void *)rw_buffer_segment(value, 0).data, (int)version, LARGE);
  publish(member, "w", value, version);
}

Test(snapshot, threads_get_whole_versions_while_their_sources_are_destroyed) {
  enum { LAST = 25 };
  team_start(5, team_options());
  rw_buffer *value = noise(LARGE, 0);
  static _Atomic uint64_t reached[3];
  task *followers[3];
  for (int i = 0; i < 3; i++) {
    followers[i] = BEGIN_ASIDE(i % 2, do_follow, .number = LAST, .context = &reached[i]);
  }
  uint64_t version = 0;
  for (int publisher = 4; publisher > 2; publisher--) {
    while (version < (publisher == 4 ? 10 : 20)) {
      publish_filled(publisher, value, ++version);
    }
    WAIT_UNTIL(reached[0] > 0, "a first version") {}
    /* Another holder, so that the fetches under way have somewhere to turn. */
    ASSERT_OK(RUN(2, do_fetch, "w"));
    member_destroy(publisher);
  }
  while (version < LAST) {
    publish_filled(2, value, ++version);
  }
  for (int i = 0; i < 3; i++) {
    ASSERT_OK(finish(followers[i]));
  }
}

Test(snapshot, a_fetch_whose_only_source_is_destroyed_gets_all_of_the_value_or_fails) {
  team_start(4, team_options());
  rw_buffer *value = noise(8 << 20, 1);
  for (int publisher = 3; publisher > 1; publisher--) {
    const char *name = text("from %d", publisher);
    task *fetches[] = {BEGIN(0, do_fetch, name), BEGIN(1, do_fetch, name)};
    publish(publisher, name, value, 1);
    if (publisher == 2) {
      ASSERT_OK(rw_store_key_count(rw_agent_store(agents[1]), NULL, &error));
    }
    member_destroy(publisher);
    for (size_t i = 0; i < RW_COUNT(fetches); i++) {
      if (finish(fetches[i]) == RW_OK) {
        assert_same(fetches[i]->result, value);
      } else {
        ASSERT_FAILS(fetches[i]->status, RW_WORKER_LOST, "no live worker holds version 1");
        cr_assert_null(fetches[i]->result);
      }
    }
  }
}

/* A root of -1 is an all-gather. */
static void exchange(int root, rw_buffer *const values[3]) {
  task *tasks[3];
  for (int i = 0; i < 3; i++) {
    tasks[i] =
        BEGIN(i, root < 0 ? do_all_gather : do_broadcast, .number = root, .value = values[i]);
  }
  for (int i = 0; i < 3; i++) {
    ASSERT_OK(finish(tasks[i]));
    size_t count = rw_buffer_count(tasks[i]->result);
    cr_assert_eq(count, root < 0 ? 3 : 1);
    for (size_t at = 0; at < count; at++) {
      cr_assert(same_bytes(rw_buffer_segment(tasks[i]->result, at),
                           rw_buffer_segment(values[root < 0 ? at : (size_t)root], 0)),
                "rank %d got another value %zu", i, at);
    }
  }
}

Test(snapshot, collectives_carry_large_values_beside_small_ones_and_keep_no_copy) {
  team_start(3, team_options());
  int images = count_images();
  rw_buffer *large[] = {noise(LARGE, 1), noise(2 << 20, 2), noise((1 << 20) + 1, 3)};
  for (int i = 0; i < 3; i++) {
    task *others[] = {BEGIN((i + 1) % 3, do_all_gather), BEGIN((i + 2) % 3, do_all_gather)};
    ASSERT_OK(rw_agent_all_gather(agents[i], NULL, large[i], RW_DEFAULT_TIMEOUT, NULL, &error));
    for (size_t other = 0; other < RW_COUNT(others); other++) {
      ASSERT_OK(finish(others[other]));
      cr_assert(same_bytes(rw_buffer_segment(others[other]->result, (size_t)i),
                           rw_buffer_segment(large[i], 0)));
      rw_buffer_unref(others[other]->result);
      others[other]->result = NULL;
    }
  }
  ASSERT_FAILS(RUN(1, do_all_gather, "alone", BRIEF, large[0]), RW_DEADLINE_EXCEEDED, "alone");
  WAIT_UNTIL(count_images() == images, "the copies to be freed") {}

  rw_buffer *mixed[] = {buffer_of("rankwire.collective.0123456789abcdef"), large[0], NULL};
  rw_buffer *lookalikes[] = {buffer_of("rankwire.collective"), buffer_of("small"),
                             buffer_of("rankwire.collective.")};
  for (int root = -1; root < 3; root++) {
    exchange(root, large);
    exchange(root, mixed);
    exchange(root, lookalikes);
  }
  ALL(do_shutdown);
}

Test(snapshot, a_large_broadcast_with_a_bad_root_or_a_lost_worker_fails_for_all) {
  team_start(3, team_options());
  rw_buffer *large = noise(LARGE, 1);
  task *root = BEGIN(0, do_broadcast, .value = large);
  ASSERT_FAILS(RUN(1, do_broadcast, .number = 3), RW_INVALID_ARGUMENT, "root");
  ASSERT_FAILS(finish(root), RW_INVALID_ARGUMENT, "rank 1 could not take part");
  ASSERT_FAILS(RUN(2, do_broadcast), RW_INVALID_ARGUMENT, "rank 1 could not take part");
  exchange(0, (rw_buffer *[]){large, NULL, NULL});
  task *casts[] = {BEGIN(0, do_broadcast, .value = large), BEGIN(1, do_broadcast)};
  member_destroy(2);
  for (size_t i = 0; i < RW_COUNT(casts); i++) {
    ASSERT_FAILS(finish(casts[i]), RW_WORKER_LOST, "worker2");
  }
}
