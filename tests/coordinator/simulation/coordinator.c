/* The process that runs the core. Each input is one step, which the referee then reviews. */
#include "common/base/buffer.h"
#include "tests/coordinator/simulation/simulation.h"

static upb_StringView flatten(simulation *sim, const rw_buffer *message) {
  char *joined = upb_Arena_Malloc(sim->arena, rw_buffer_size(message));
  rw_buffer_flatten(message, (uint8_t *)joined);
  return (upb_StringView){joined, rw_buffer_size(message)};
}

static void on_send(void *context, rw_job_stream *at_core, rw_buffer *message) {
  simulation *sim = context;
  stream *on = RW_CONTAINER(at_core, stream, at_core);
  CHECK(sim, !on->closed_at_core, "the core sent on stream %d, which has ended", on->number);
  reply *sent = SIM_NEW(sim, reply);
  *sent = (reply){.stream = on, .bytes = flatten(sim, message)};
  sent->message = rankwire_v1_ToWorker_parse_ex(sent->bytes.data, sent->bytes.size, NULL,
                                                kUpb_DecodeOption_AliasString, sim->arena);
  if (sent->message == NULL) {
    sim_fail(sim, "the core sent something that is no ToWorker");
    return;
  }
  sim->quiet &= rankwire_v1_ToWorker_has_beat(sent->message);
  if (is_counted(sent->message)) {
    sessions_core_sends(sim, sent);
  }
  *sim->replies_end = sent;
  sim->replies_end = &sent->next;
  network_send_down(sim, sent);
}

static void close_at_core(stream *on) {
  on->closed_at_core = true;
  if (on->session->owner->held_by_core == on) {
    on->session->owner->held_by_core = NULL;
  }
}

static void on_hang_up(void *context, rw_job_stream *at_core) {
  simulation *sim = context;
  stream *on = RW_CONTAINER(at_core, stream, at_core);
  CHECK(sim, !on->closed_at_core, "the core hung up on stream %d, which has ended", on->number);
  TRACE(sim, "core hangs up on stream %d", on->number);
  close_at_core(on);
  (sim->dying ? network_break : network_hang_up)(sim, on);
}

static void end_step(simulation *sim) {
  /* A later Beat confirms what is committed, and a Welcome leaves only once its count is. */
  bool commits = sim_chance(sim, 20);
  members_review(sim, sim->quiet);
  sim->quiet = false;
  for (const reply *sent = sim->replies; sent != NULL; sent = sent->next) {
    replies_review(sim, sent);
    commits |= rankwire_v1_ToWorker_has_welcome(sent->message);
  }
  sim->replies = NULL;
  sim->replies_end = &sim->replies;
  sim->step++;
  if (sim->config.durable && commits) {
    takeover_commit(sim);
  }
}

static rw_probe_result probe_result(const simulation *sim, const worker *target) {
  if (target->vanished || target->cut_off_until > sim->now) {
    return RW_PROBE_UNKNOWN;
  }
  return target->process.ended || target->firewalled ? RW_PROBE_REFUSED : RW_PROBE_ANSWERED;
}

static void finish_probe(simulation *sim, void *subject) {
  worker *target = subject;
  rw_probe_result result = probe_result(sim, target);
  if (result == RW_PROBE_REFUSED && target->port_answered && rw_worker_is_live(target->state)) {
    TRACE(sim, "the port of %s#%d refuses", WHO(target));
    target->proven_dead = target->held_by_core == NULL;
    sim->reached->lost_by_probe++;
  }
  target->host_answered |=
      result == RW_PROBE_ANSWERED || (result == RW_PROBE_REFUSED && target->held_by_core == NULL);
  target->port_refuses = result == RW_PROBE_REFUSED && target->port_answered;
  target->port_answered |= result == RW_PROBE_ANSWERED;
  rw_job_probed(sim->job, target->incarnation, result);
  end_step(sim);
}

static void on_probe(void *context, const rw_address *address, bool suspect, uint64_t incarnation) {
  (void)address;
  simulation *sim = context;
  worker *target = sim->workers[incarnation - 1];
  sim_after(sim, network_probe_time(sim, target, suspect), &sim->coordinator, finish_probe, target);
}

/* Once the faults are over, an elastic launcher gives up the ranks that it has not refilled. */
static void abandon_ranks(simulation *sim) {
  FOR_EACH_WORKER(each, sim) {
    uint32_t rank = 1U << (uint32_t)each->launch_rank;
    if (each->launch_rank < sim->config.world_size && each->state == RW_LOST && !each->replaced &&
        (sim->abandoned & rank) == 0) {
      TRACE(sim, "the launcher will not replace %s#%d", WHO(each));
      uint64_t completed = sim->reached->job_completed;
      sim->abandoned |= rank;
      rw_job_abandon(sim->job, each->launch_rank);
      end_step(sim);
      sim->reached->shutdown_awaited_launcher += sim->reached->job_completed - completed;
    }
  }
}

static void tick(simulation *sim, void *unused) {
  sim->quiet = true;
  rw_time wait = rw_job_tick(sim->job, sim->now);
  end_step(sim);
  if (sim->grouped && sim->config.elastic && sim->table->generation > 0 && sim_is_calm(sim) &&
      sim_chance(sim, 10)) {
    abandon_ranks(sim);
  }
  sim_after(sim, wait, &sim->coordinator, tick, unused);
}

static void on_worker(void *context, rw_worker_event what, const rw_worker_row *row,
                      const rw_certificate_id *certificate RW_UNUSED, const rw_address *origin) {
  (void)origin;
  simulation *sim = context;
  sim->quiet = false;
  if (what == RW_WORKER_WAS_LOST && row->incarnation != 0) {
    sim->losses[sim->loss_count++] = sim->workers[row->incarnation - 1];
  }
}

static void create_job(simulation *sim) {
  rw_job_output output = {on_send,        on_hang_up,          on_probe,
                          .context = sim, .worker = on_worker, .send_now = on_send};
  sim->job = rw_job_create(&sim->config, &output);
}

void coordinator_replace_job(simulation *sim) {
  sim->dying = true;
  rw_job_destroy(sim->job);
  sim->dying = false;
  create_job(sim);
}

void coordinator_start(simulation *sim) {
  sim->table = SIM_NEW(sim, member_table);
  for (int group = 1; group <= GUESTS; group++) {
    sim->group_tables[group] = SIM_NEW(sim, member_table);
    sim->group_tables[group]->group = group;
  }
  sim->step = 1;
  sim->replies_end = &sim->replies;
  create_job(sim);
  tick(sim, NULL);
}

void coordinator_receive(simulation *sim, stream *on, const packet *message) {
  /* An arena of its own, so that the sanitizer sees a pointer that the core keeps. */
  upb_Arena *arena = rw_arena_create();
  const rankwire_v1_FromWorker *parsed =
      rankwire_v1_FromWorker_parse(message->bytes.data, message->bytes.size, arena);
  bool had_left = on->session->owner->state == RW_COMPLETED;
  /* What is read from a stream that has ended goes in too, and must count for nothing. */
  if (!on->closed_at_core) {
    sessions_core_gets(sim, on, message, parsed);
  }
  if (!on->closed_at_core && message->request != NULL) {
    (message->withdraws ? expect_for_withdrawal : expect_for_request)(sim, message->request);
  }
  sim->quiet = rankwire_v1_FromWorker_has_beat(parsed);
  sim->place_claimed |= on->session->owner->state == RW_UNINITED;
  rw_job_receive(sim->job, &on->at_core, parsed, message->bytes.size);
  upb_Arena_Free(arena);
  if (!on->closed_at_core && !on->session->bulk && !had_left) {
    members_heard(sim, on);
  }
  end_step(sim);
}

void coordinator_disconnected(simulation *sim, void *subject) {
  stream *on = subject;
  if (!on->closed_at_core) {
    TRACE(sim, "core sees stream %d end", on->number);
    close_at_core(on);
    rw_job_disconnected(sim->job, &on->at_core);
    end_step(sim);
  }
}

void coordinator_exited(simulation *sim, void *subject) {
  worker *dead = subject;
  /* A launcher reports an exit before it starts another process as that rank. */
  FOR_EACH_WORKER(other, sim) {
    if (other->role == REPLACEMENT && other->launch_rank == dead->launch_rank &&
        other->incarnation > dead->incarnation) {
      return;
    }
  }
  TRACE(sim, "the launcher reports the exit of %s#%d", WHO(dead));
  /* The core may still take an earlier process of the rank for live. */
  FOR_EACH_WORKER(each, sim) {
    if (each->launch_rank == dead->launch_rank && rw_worker_is_live(each->state)) {
      each->proven_dead = true;
      sim->reached->lost_by_exit++;
    }
  }
  if (sim->table->generation == 0 && !sim->config.elastic) {
    expect_failed_join(sim);
  }
  rw_job_exited(sim->job, dead->launch_rank, "was killed by SIGKILL");
  end_step(sim);
}

void coordinator_pause(simulation *sim, rw_time span) {
  TRACE(sim, "the coordinator is suspended for %.3f s", rw_seconds(span));
  sim_suspend(sim, &sim->coordinator, span);
}
