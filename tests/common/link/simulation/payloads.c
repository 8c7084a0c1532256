/* Payloads of every size class and many layouts, and the check of one that has arrived. */
#include <string.h>

#include "tests/common/link/simulation/simulation.h"

enum { MAX_SIZE = 5 * RW_BULK_CHUNK_SIZE, MAX_SHIFT = 1 << 16, MAX_SEGMENTS = 200 };

/* Each payload is a part of one long random text. */
static const uint8_t *bytes_of(const payload *plan) {
  static uint8_t text[MAX_SIZE + MAX_SHIFT];
  static uint64_t state;
  for (size_t i = state == 0 ? 0 : sizeof text; i < sizeof text; i++) {
    text[i] = (uint8_t)sim_next(&state, 256);
  }
  return text + (plan->seed % MAX_SHIFT);
}

static size_t choose_size(void) {
  static const size_t limits[] = {1, RW_MAX_SMALL_PAYLOAD, RW_BULK_CHUNK_SIZE,
                                  (size_t)2 * RW_BULK_CHUNK_SIZE};
  if (sim.heavy) {
    return RW_MAX_SMALL_PAYLOAD - sim_below(1024);
  }
  switch (sim_below(sim.mostly_large ? 4 : 16)) {
    case 0:
    case 1:
      return limits[sim_below(RW_COUNT(limits))] - 1 + sim_below(3);
    case 2:
      return sim_below(RW_BULK_CHUNK_SIZE);
    case 3:
      return sim_below(MAX_SIZE);
    default:
      return sim_below(300);
  }
}

payload payload_choose(void) {
  payload plan = {.seed = sim_below(UINT64_MAX), .segments = 1};
  plan.size = choose_size();
  if (sim_chance(50)) {
    plan.segments = (plan.size > 0) + sim_below(sim_chance(70) ? 5 : MAX_SEGMENTS);
  }
  return plan;
}

/* Some segments are empty, some tiny, and some end where a chunk does. */
static void lay_out(const payload *plan, const uint8_t *bytes, rw_bytes *segments) {
  uint64_t state = plan->seed;
  for (size_t i = 0, done = 0; i < plan->segments; i++) {
    size_t left = plan->size - done;
    size_t size = sim_next(&state, (2 * left / (plan->segments - i)) + 1);
    uint64_t kind = sim_next(&state, 16);
    if (kind < 4) {
      size = kind;
    } else if (kind == 4 && plan->segments < 8) {
      size = RW_BULK_CHUNK_SIZE - (done % RW_BULK_CHUNK_SIZE);
    }
    segments[i] = (rw_bytes){bytes + done, i + 1 == plan->segments ? left : RW_MIN(size, left)};
    done += segments[i].size;
  }
}

static void count_release(void *context RW_UNUSED) { sim.payloads--; }

rw_buffer *payload_make(const payload *plan, uint8_t **memory) {
  const uint8_t *bytes = bytes_of(plan);
  if (memory != NULL) {
    bytes = *memory = memcpy(gpr_malloc(plan->size + 1), bytes, plan->size);
  }
  rw_bytes segments[MAX_SEGMENTS];
  lay_out(plan, bytes, segments);
  rw_buffer *buffer = rw_buffer_wrap(segments, plan->segments, count_release, NULL);
  rw_buffer_set_lifetime(buffer, memory != NULL ? RW_UNTIL_COMPLETED : RW_UNTIL_RELEASED);
  sim.payloads++;
  return buffer;
}

void payload_revoke(const payload *plan, uint8_t **memory) {
  if (*memory != NULL) {
    explicit_bzero(*memory, plan->size);
    free(*memory);
    *memory = NULL;
  }
}

bool payload_matches(const payload *plan, const rw_buffer *buffer) {
  rw_bytes expected[MAX_SEGMENTS];
  lay_out(plan, bytes_of(plan), expected);
  bool same = buffer != NULL && rw_buffer_count(buffer) == plan->segments;
  for (size_t i = 0; same && i < plan->segments; i++) {
    rw_bytes segment = rw_buffer_segment(buffer, i);
    same = segment.size == expected[i].size &&
           memcmp(segment.data, expected[i].data, segment.size) == 0;
  }
  return same;
}
