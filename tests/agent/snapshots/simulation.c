/* Advances the workers, the links and the coordinator, a millisecond at a time. */
#include "tests/agent/snapshots/simulation.h"

#include <criterion/criterion.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base/memory.h"

static const rw_time step = RW_MILLISECOND;
static const rw_time handshake = 10 * RW_MILLISECOND;
static const rw_time heartbeat_timeout = 5 * RW_SECOND;
static const rw_time time_limit = 300 * RW_SECOND;
/* Between the workers of a host, in bytes a second. */
static const double memory_rate = 1e12;

simulation *sim_create(size_t fetchers, size_t per_host, size_t pieces, double rate) {
  simulation *sim = RW_NEW(simulation);
  sim->piece_count = pieces;
  sim->worker_count = fetchers + 1;
  sim->hosts = gpr_zalloc(sim->worker_count * sizeof *sim->hosts);
  sim->workers = gpr_zalloc(sim->worker_count * sizeof *sim->workers);
  for (size_t i = 0; i < sim->worker_count; i++) {
    sim->hosts[i] = (sim_host){.up.rate = rate, .down.rate = rate};
    sim->workers[i].host = &sim->hosts[i / per_host];
    sim->workers[i].pieces = gpr_zalloc(pieces * sizeof(rw_piece));
  }
  rw_relay_tree_init(&sim->tree, pieces * RW_RELAY_PIECE_SIZE);
  return sim;
}

static bool is_in_tree(const sim_worker *worker) {
  return worker->phase >= MANIFEST && worker->phase <= WHOLE;
}

static bool is_fetching(const sim_worker *worker) {
  return worker->phase == MANIFEST || worker->phase == DATA;
}

static void leave(simulation *sim, sim_worker *worker, sim_phase phase) {
  if (is_in_tree(worker)) {
    rw_relay_remove(&sim->tree, &worker->relay);
  }
  worker->phase = phase;
}

void sim_destroy(simulation *sim) {
  for (size_t i = 0; i < sim->worker_count; i++) {
    leave(sim, &sim->workers[i], LOST);
    free(sim->workers[i].pieces);
  }
  cr_assert(sim->tree.whole == 0 && sim->tree.fetching == 0 && sim->tree.hosts.root == NULL);
  free(sim->workers);
  free(sim->hosts);
  free(sim);
}

static bool is_frozen(const simulation *sim, const sim_worker *worker) {
  return worker->frozen_at > 0 && sim->now >= worker->frozen_at &&
         sim->now - worker->frozen_at < worker->freeze;
}

static size_t index_of(const rw_snapshot_source *source) {
  return strtoul(source->worker, NULL, 10);
}

static void answer(simulation *sim, sim_worker *worker) {
  rw_relay *wanted = worker->asked_for != SIZE_MAX && is_in_tree(&sim->workers[worker->asked_for])
                         ? &sim->workers[worker->asked_for].relay
                         : NULL;
  rw_relay *relays[RW_MAX_RELAY_SOURCES];
  rw_snapshot_source sources[RW_MAX_RELAY_SOURCES];
  size_t count = rw_relay_route(&sim->tree, &worker->relay, wanted, relays);
  for (size_t i = 0; i < count; i++) {
    const sim_worker *source = RW_CONTAINER(relays[i], sim_worker, relay);
    cr_assert(source->phase == WHOLE || source->relay.order < worker->relay.order,
              "seed %" PRIu64 ": a source that could make a cycle", sim->seed);
    (void)snprintf(sources[i].worker, sizeof sources[i].worker, "%td", source - sim->workers);
    sources[i].same_host = source->host == worker->host;
  }
  worker->asked = false;
  worker->wake_at = 0;
  if (count > 0) {
    rw_schedule_set_sources(&worker->schedule, sources, count, sim->now);
    return;
  }
  cr_assert_eq(sim->tree.whole, 0, "seed %" PRIu64 ": a fetch failed beside a holder", sim->seed);
  leave(sim, worker, FAILED);
}

static void begin(simulation *sim, sim_worker *worker) {
  worker->relay.host = (uint64_t)(worker->host - sim->hosts);
  rw_relay_add(&sim->tree, &worker->relay);
  worker->phase = MANIFEST;
  worker->pieces[0] = (rw_piece){.size = 1};
  worker->asked_for = SIZE_MAX;
  rw_schedule_begin(&worker->schedule, worker->pieces, 1, sim->now);
}

static void finish(simulation *sim, sim_worker *worker) {
  rw_relay_set_whole(&sim->tree, &worker->relay);
  worker->phase = WHOLE;
  worker->ended_at = sim->now;
}

static void find_oldest(const simulation *sim, sim_worker *worker, size_t first, size_t end,
                        sim_flow *flow) {
  const rw_scheduled_read *reads = worker->schedule.reads;
  size_t oldest = SIZE_MAX;
  for (size_t slot = first; slot < end; slot++) {
    if (reads[slot].serial != 0 &&
        (oldest == SIZE_MAX || reads[slot].serial < reads[oldest].serial)) {
      oldest = slot;
    }
  }
  flow->slot = oldest;
  if (oldest == SIZE_MAX || reads[oldest].serial == flow->serial) {
    return;
  }
  flow->serial = reads[oldest].serial;
  sim_worker *source = &sim->workers[index_of(&worker->schedule.sources[reads[oldest].source])];
  if (source != flow->source) {
    *flow = (sim_flow){oldest, flow->serial, source, .connected_at = sim->now + handshake};
  }
}

static void advance(simulation *sim, sim_worker *worker) {
  rw_schedule *schedule = &worker->schedule;
  if (schedule->missing == 0 && worker->phase == DATA) {
    finish(sim, worker);
    return;
  }
  if (schedule->missing == 0) {
    worker->phase = DATA;
    for (size_t i = 0; i < sim->piece_count; i++) {
      worker->pieces[i] = (rw_piece){i * RW_RELAY_PIECE_SIZE, .size = RW_RELAY_PIECE_SIZE};
    }
    rw_schedule_begin(schedule, worker->pieces, sim->piece_count, sim->now);
  }
  bool ask = false;
  worker->wake_at = rw_schedule_advance(schedule, sim->now, &ask);
  if (ask) {
    worker->asked = true;
    worker->asked_for = schedule->source_count > 0 ? index_of(schedule->sources) : SIZE_MAX;
    sim->questions++;
  }
  find_oldest(sim, worker, 0, RW_SCHEDULE_WINDOW, &worker->flows[0]);
  find_oldest(sim, worker, RW_SCHEDULE_WINDOW, RW_SCHEDULE_READS, &worker->flows[1]);
}

/* Returns whether it is fetching, and can run. */
static bool tend(simulation *sim, sim_worker *worker) {
  bool frozen = is_frozen(sim, worker);
  if ((worker->killed_at > 0 && sim->now >= worker->killed_at) ||
      (frozen && sim->now - worker->frozen_at >= heartbeat_timeout)) {
    leave(sim, worker, LOST);
  }
  if (frozen) {
    return false;
  }
  if (worker->phase == NOT_BEGUN && sim->now >= worker->begins_at) {
    begin(sim, worker);
    answer(sim, worker);
  } else if (is_fetching(worker) && worker->asked) {
    answer(sim, worker);
  }
  if (is_fetching(worker) && sim->now >= worker->wake_at) {
    advance(sim, worker);
  }
  return is_fetching(worker);
}

/* Returns whether the source is sending the oldest read. It may fail that instead. */
static bool is_served(simulation *sim, sim_worker *worker, sim_flow *flow) {
  const sim_worker *source = flow->source;
  if (!is_fetching(worker) || flow->slot == SIZE_MAX || sim->now < flow->connected_at ||
      (source->phase != LOST && is_frozen(sim, source))) {
    return false;
  }
  const rw_scheduled_read *read = &worker->schedule.reads[flow->slot];
  if (source->phase == WHOLE ||
      (source->phase == DATA &&
       (worker->phase == MANIFEST || read->piece < source->schedule.first ||
        (read->source == 0 && source->pieces[read->piece].done)))) {
    return true;
  }
  flow->bytes = 0;
  if (!is_in_tree(source) || read->source > 0) {
    rw_schedule_failed(&worker->schedule, flow->slot, sim->now);
    advance(sim, worker);
  }
  return false;
}

static void receive(simulation *sim, sim_worker *worker, sim_flow *flow) {
  flow->bytes += flow->rate * rw_seconds(step);
  while (is_served(sim, worker, flow)) {
    double size = (double)worker->pieces[worker->schedule.reads[flow->slot].piece].size;
    if (flow->bytes < size) {
      return;
    }
    flow->bytes -= size;
    if (flow->source->host != worker->host) {
      flow->source->host->sent += size;
      worker->host->received += size;
    }
    rw_schedule_arrived(&worker->schedule, flow->slot, sim->now);
    advance(sim, worker);
  }
}

#define EACH_FLOW(sim, worker, flow)                                                            \
  for (sim_worker * (worker) = (sim)->workers; (worker) < (sim)->workers + (sim)->worker_count; \
       (worker)++)                                                                              \
    for (sim_flow * (flow) = (worker)->flows; (flow) < (worker)->flows + 2; (flow)++)           \
      if ((flow)->rate > 0)

enum { SHARING_ROUNDS = 4 };

static double offer(const sim_link *link, double given) {
  return given + ((link->rate - link->given) / link->users);
}

/* Gives each transfer a fair share of its narrower link, and then shares out what is left. */
static void share_links(simulation *sim) {
  for (int round = 0; round < SHARING_ROUNDS; round++) {
    EACH_FLOW(sim, worker, flow) {
      if (flow->source->host != worker->host) {
        double given = round == 0 ? 0 : flow->rate;
        flow->rate =
            RW_MIN(offer(&flow->source->host->up, given), offer(&worker->host->down, given));
        flow->more = flow->rate - given;
      }
    }
    EACH_FLOW(sim, worker, flow) {
      if (flow->source->host != worker->host) {
        flow->source->host->up.given += flow->more;
        worker->host->down.given += flow->more;
      }
    }
  }
}

/* Returns whether any fetch has yet to end. */
static bool take_step(simulation *sim) {
  bool unfinished = false;
  for (sim_host *host = sim->hosts; host < sim->hosts + sim->worker_count; host++) {
    host->up = (sim_link){.rate = host->up.rate};
    host->down = (sim_link){.rate = host->down.rate};
  }
  for (sim_worker *worker = sim->workers; worker < sim->workers + sim->worker_count; worker++) {
    bool runs = tend(sim, worker);
    unfinished |= worker->phase < WHOLE;
    for (sim_flow *flow = worker->flows; flow < worker->flows + 2; flow++) {
      flow->rate = runs && is_served(sim, worker, flow) ? memory_rate : 0;
      if (flow->rate > 0 && flow->source->host != worker->host) {
        flow->source->host->up.users++;
        worker->host->down.users++;
      }
    }
  }
  share_links(sim);
  /* From the last, so that a piece mostly takes a step for each hop. */
  for (sim_worker *worker = sim->workers + sim->worker_count - 1; worker > sim->workers; worker--) {
    for (sim_flow *flow = worker->flows; flow < worker->flows + 2; flow++) {
      if (flow->rate > 0) {
        receive(sim, worker, flow);
      }
    }
  }
  return unfinished;
}

void sim_run(simulation *sim) {
  begin(sim, sim->workers);
  finish(sim, sim->workers);
  while (sim->now < time_limit && take_step(sim)) {
    sim->now += step;
  }
  cr_assert_lt(sim->now, time_limit, "seed %" PRIu64 ": a fetch has not ended", sim->seed);
}
