/* Simulated time, and the one source of chance. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "tests/coordinator/simulation/simulation.h"

/* The finalizer of SplitMix64. */
uint64_t sim_mix(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

int64_t sim_below(simulation *sim, int64_t limit) {
  sim->random += 0x9e3779b97f4a7c15;
  return (int64_t)(sim_mix(sim->random) % (uint64_t)limit);
}

bool sim_chance(simulation *sim, int percent) { return sim_below(sim, 100) < percent; }

bool sim_is_calm(const simulation *sim) { return sim->now >= FAULTS_END; }

void sim_suspend(simulation *sim, process *who, rw_time span) {
  rw_time from = RW_MAX(who->suspended_until, sim->now);
  who->suspended_until = RW_MAX(who->suspended_until, sim->now + span);
  who->suspended_for += who->suspended_until - from;
  who->suspensions++;
}

rw_time sim_running_time(const simulation *sim, const process *who) {
  return sim->now - who->suspended_for;
}

rw_time sim_charged_time(const simulation *sim, const process *who) {
  return sim_running_time(sim, who) + (2 * TICK * who->suspensions);
}

void *sim_allocate(simulation *sim, size_t size) {
  return memset(upb_Arena_Malloc(sim->arena, size), 0, size);
}

static bool precedes(const event *a, const event *b) {
  return a->at != b->at ? a->at < b->at : a->order < b->order;
}

static void push(simulation *sim, event added) {
  if (sim->event_count == MAX_EVENTS) {
    sim_fail(sim, "more than %d events are pending", MAX_EVENTS);
    return;
  }
  size_t hole = sim->event_count++;
  for (; hole > 0 && precedes(&added, &sim->events[(hole - 1) / 2]); hole = (hole - 1) / 2) {
    sim->events[hole] = sim->events[(hole - 1) / 2];
  }
  sim->events[hole] = added;
}

static event pop(simulation *sim) {
  event first = sim->events[0];
  event last = sim->events[--sim->event_count];
  size_t hole = 0;
  for (size_t child = 1; child < sim->event_count; child = 2 * hole + 1) {
    child += child + 1 < sim->event_count && precedes(&sim->events[child + 1], &sim->events[child]);
    if (!precedes(&sim->events[child], &last)) {
      break;
    }
    sim->events[hole] = sim->events[child];
    hole = child;
  }
  sim->events[hole] = last;
  return first;
}

void sim_after(simulation *sim, rw_time delay, const process *in, action act, void *subject) {
  push(sim, (event){sim->now + delay, sim->scheduled++, in, act, subject});
}

bool sim_advance(simulation *sim) {
  if (sim->event_count == 0) {
    return false;
  }
  event next = pop(sim);
  sim->now = next.at;
  if (next.in != NULL && next.in->suspended_until > sim->now) {
    next.at = next.in->suspended_until; /* it keeps its order, so streams keep theirs */
    push(sim, next);
  } else if (next.in == NULL || !next.in->ended) {
    next.act(sim, next.subject);
  }
  return true;
}

void sim_fail(simulation *sim, const char *format, ...) {
  if (sim->failure[0] == '\0') {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sim->failure, sizeof sim->failure, format, arguments);
    va_end(arguments);
  }
}

void sim_trace(const simulation *sim, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fprintf(stderr, "%8.4f  ", rw_seconds(sim->now));
  vfprintf(stderr, format, arguments);
  fputc('\n', stderr);
  va_end(arguments);
}
