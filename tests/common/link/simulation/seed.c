/* The random numbers of one seed, its trace, and the report of its failure. */
#include <stdarg.h>
#include <stdio.h>

#include "tests/common/link/simulation/simulation.h"

simulation sim;

void sim_fail(const char *format, ...) {
  (void)fprintf(stderr, "at %.4f s: ", rw_seconds(rw_now()));
  va_list arguments;
  va_start(arguments, format);
  (void)vfprintf(stderr, format, arguments);
  va_end(arguments);
  (void)fputc('\n', stderr);
  abort();
}

void sim_trace(const char *format, ...) {
  if (sim.tracing) {
    (void)fprintf(stderr, "%9.4f ", rw_seconds(rw_now()));
    va_list arguments;
    va_start(arguments, format);
    (void)vfprintf(stderr, format, arguments);
    va_end(arguments);
    (void)fputc('\n', stderr);
  }
}

/* SplitMix64. */
uint64_t sim_next(uint64_t *state, uint64_t bound) {
  uint64_t mixed = *state += 0x9e3779b97f4a7c15U;
  mixed = (mixed ^ (mixed >> 30U)) * 0xbf58476d1ce4e5b9U;
  mixed = (mixed ^ (mixed >> 27U)) * 0x94d049bb133111ebU;
  return (mixed ^ (mixed >> 31U)) % bound;
}

uint64_t sim_below(uint64_t bound) { return sim_next(&sim.random, bound); }

bool sim_chance(unsigned percent) { return sim_below(100) < percent; }

rw_time sim_later(rw_time longest) {
  if (!sim.faulty || sim_chance(60)) {
    return rw_now();
  }
  return rw_after((rw_time)sim_below(sim_chance(70) ? longest / 32 : longest));
}

const char *sim_name(side at) { return at == CALLER ? "the caller" : "the server"; }
