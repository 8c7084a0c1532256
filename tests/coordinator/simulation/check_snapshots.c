/* The referee's model of the job's one snapshot: its versions, and who holds the newest. */
#include "tests/coordinator/simulation/simulation.h"

static bool is_published(const simulation *sim) { return sim->version > sim->unpublished; }

static void publish(simulation *sim, request *wait) {
  sim->reached->published_after_takeover +=
      sim->publication != NULL && sim->publication->taken_at < sim->taken_over_at;
  sim->publication = wait;
  wait->from->held_version = wait->expected.number = ++sim->version;
  expect_code(sim, wait, RW_OK);
  FOR_EACH_WORKER(each, sim) {
    if (is_open(each->waits[SIDE_THREAD], AWAIT)) {
      expect_code(sim, each->waits[SIDE_THREAD], RW_OK);
      sim->reached->fetcher_woken++;
    }
  }
}

static void fetch(simulation *sim, request *wait) {
  worker *from = wait->from;
  from->fetched_version = 0;
  if (!is_published(sim)) {
    expect_code(sim, wait, RW_ABORTED);
    return;
  }
  bool has_source = false;
  FOR_EACH_WORKER(each, sim) {
    has_source |= rw_worker_is_live(each->state) &&
                  (each->held_version == sim->version || each->fetched_version == sim->version);
  }
  rw_worker_state publisher = sim->publication->from->state;
  if (!has_source) {
    expect_code(sim, wait, publisher == RW_LOST ? RW_WORKER_LOST : RW_UNAVAILABLE);
    sim->reached->version_gone++;
    return;
  }
  expect_code(sim, wait, RW_OK);
  wait->expected.number = sim->version;
  wait->expected.flag = from->held_version != sim->version; /* it needs a source */
  from->fetched_version = wait->expected.flag ? sim->version : 0;
  sim->reached->fetched_from_survivor += wait->expected.flag && rw_worker_is_gone(publisher);
}

void snapshots_expect(simulation *sim, request *wait) {
  worker *from = wait->from;
  if (wait->kind == PUBLISH) {
    publish(sim, wait);
  } else if (wait->kind == FETCH) {
    fetch(sim, wait);
  } else if (wait->kind == UNPUBLISH) {
    sim->unpublished = sim->version;
    expect_code(sim, wait, sim->version > 0 ? RW_OK : RW_NOT_FOUND);
  } else if (wait->kind == FINISH) {
    from->held_version = RW_MAX(from->held_version, from->fetched_version);
    from->fetched_version = 0;
    expect_code(sim, wait, RW_OK);
    sim->reached->fetched++;
  } else if (is_published(sim) && sim->version > wait->amount) {
    expect_code(sim, wait, RW_OK);
  }
}

/* The number of the version that has this id; or 0. */
static int64_t number_of(const simulation *sim, uint64_t id) {
  FOR_EACH_WORKER(each, sim) {
    const request *found = worker_find_request(each, id);
    if (found != NULL && found->kind == PUBLISH) {
      return found->expected.number;
    }
  }
  return 0;
}

void snapshots_review_answer(simulation *sim, const request *wait,
                             const rankwire_v1_Response *got) {
  if (wait->kind != PUBLISH && wait->kind != FETCH) {
    return;
  }
  const rankwire_v1_SnapshotVersion *version = rankwire_v1_Response_snapshot(got);
  int64_t number = (int64_t)rankwire_v1_SnapshotVersion_number(version);
  size_t sources = 0;
  rankwire_v1_SnapshotVersion_sources(version, &sources);
  CHECK(sim, number == wait->expected.number, "request %d got version %d, and not %d",
        (int)wait->id, (int)number, (int)wait->expected.number);
  CHECK(sim,
        wait->kind != FETCH || number_of(sim, rankwire_v1_SnapshotVersion_id(version)) == number,
        "request %d got the id of another version", (int)wait->id);
  CHECK(sim, (sources > 0) == wait->expected.flag, "request %d got %zu sources", (int)wait->id,
        sources);
}

void snapshots_review_release(simulation *sim, const worker *to,
                              const rankwire_v1_Release *release) {
  int64_t number = number_of(sim, rankwire_v1_Release_id(release));
  CHECK(sim, number > 0 && (number < to->held_version || number <= sim->unpublished),
        "%s#%d was told to free version %d, and has no newer one", WHO(to), (int)number);
  sim->reached->version_released++;
}

void snapshots_review_holders(simulation *sim) {
  rankwire_v1_JobStatus *status = rankwire_v1_JobStatus_new(sim->arena);
  rw_job_describe(sim->job, status, sim->arena);
  size_t names = 0;
  const rankwire_v1_SnapshotStatus *const *shown = rankwire_v1_JobStatus_snapshots(status, &names);
  CHECK(sim, names == is_published(sim), "the core shows %zu snapshots", names);
  if (names == 0) {
    return;
  }
  size_t count = 0;
  const int32_t *ranks = rankwire_v1_SnapshotStatus_holders(shown[0], &count);
  uint32_t known = 0;
  for (size_t i = 0; i < count; i++) {
    known |= 1U << (uint32_t)ranks[i];
  }
  uint32_t holders = 0;
  FOR_EACH_WORKER(each, sim) {
    rw_rank rank = shown_rank(sim, each);
    if (rw_worker_is_live(each->state) && each->held_version == sim->version &&
        rank != RW_NO_RANK) {
      holders |= 1U << (uint32_t)rank;
    }
  }
  CHECK(sim,
        known == holders && (int64_t)rankwire_v1_SnapshotStatus_version(shown[0]) == sim->version,
        "version %d is held by the set of ranks %#x, and the core says %#x", (int)sim->version,
        holders, known);
  sim->reached->holder_outlived_coordinator += holders != 0;
}
