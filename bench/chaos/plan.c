/* Draws each call's size, timeout and behaviour from its number. */
#include "bench/chaos/plan.h"

#include <stdatomic.h>
#include <string.h>

#include "bench/faults/require.h"

enum { KIB = 1024, MIB = 1024 * KIB, PATTERN_BYTES = 48 * MIB, HUGE_PERIOD = 1000 };

static uint64_t pattern[PATTERN_BYTES / sizeof(uint64_t)];
static uint64_t run_seed;
static int job_size;
static atomic_long held;

/* SplitMix64. */
uint64_t draw(uint64_t *series, uint64_t bound) {
  uint64_t value = *series += 0x9e3779b97f4a7c15U;
  value = (value ^ (value >> 30U)) * 0xbf58476d1ce4e5b9U;
  value = (value ^ (value >> 27U)) * 0x94d049bb133111ebU;
  return (value ^ (value >> 31U)) % bound;
}

void plans_prepare(uint64_t seed, int workers) {
  run_seed = draw(&seed, UINT64_MAX);
  job_size = workers;
  for (size_t i = 0; i < sizeof pattern / sizeof *pattern; i++) {
    pattern[i] = draw(&seed, UINT64_MAX);
  }
}

static size_t draw_size(uint64_t *series) {
  uint64_t kind = draw(series, 100);
  if (kind < 10) {
    return 0;
  }
  if (kind < 85) {
    return draw(series, 256);
  }
  if (kind < 96) {
    return draw(series, 16UL * KIB);
  }
  /* The transports change their ways at 64 KiB and at 128 KiB. */
  return kind < 99 ? (64UL * KIB << draw(series, 2)) - 64 + draw(series, 128) : draw(series, MIB);
}

static payload draw_payload(uint64_t *series, bool huge) {
  payload drawn = {.empty = !huge && draw(series, 50) == 0};
  drawn.count = huge || draw(series, 2) == 0 ? 1 + draw(series, MAX_PIECES) : 0;
  for (size_t i = 0; i < drawn.count; i++) {
    size_t most = PATTERN_BYTES / drawn.count;
    size_t size = huge ? most - draw(series, most * 3 / 4) : draw_size(series);
    drawn.pieces[i] = (rw_bytes){(char *)pattern + draw(series, PATTERN_BYTES - size + 1), size};
  }
  return drawn;
}

static payload draw_large_payload(uint64_t *series, size_t least) {
  payload drawn = {.count = 1 + draw(series, MAX_PIECES)};
  size_t whole = least + draw(series, 256UL * KIB << draw(series, 6));
  for (size_t i = 0; i < drawn.count; i++) {
    size_t size = whole / drawn.count;
    drawn.pieces[i] = (rw_bytes){(char *)pattern + draw(series, PATTERN_BYTES - size + 1), size};
  }
  return drawn;
}

plan plan_of(ticket call) {
  static const manner manners[] = {BLOCK, BLOCK, CALL_BACK, CALL_BACK, CALL_BACK, CANCEL};
  static const answer answers[] = {REPLY, REPLY, REPLY, ECHO, ECHO, FAIL, DAWDLE, KEEP, NEST};
  uint64_t series = run_seed ^ ((uint64_t)call.life << 32U | call.serial);
  plan drawn = {.call = call, .timeout = RW_NO_TIMEOUT};
  drawn.target = (int)draw(&series, (uint64_t)job_size);
  drawn.manner = manners[draw(&series, sizeof manners / sizeof *manners)];
  drawn.answer = answers[draw(&series, sizeof answers / sizeof *answers)];
  /* From microseconds up, to meet calls of every size at every stage. */
  drawn.delay = 1e-6 * (double)draw(&series, 16U << draw(&series, 13));
  if (draw(&series, 5) == 0) {
    drawn.timeout = 1e-6 * (double)(1 + draw(&series, 64U << draw(&series, 14)));
  }
  /* Early in each period, so that a short life has them too. */
  drawn.request = draw_payload(&series, call.serial % HUGE_PERIOD == 50);
  drawn.reply = draw_payload(&series, call.serial % HUGE_PERIOD == 150);
  if (call.serial >= FIRST_LARGE_SERIAL) {
    drawn.target = (int)(call.serial % (uint32_t)job_size);
    drawn.manner = CALL_BACK;
    drawn.timeout = RW_NO_TIMEOUT;
    drawn.request =
        draw_large_payload(&series, call.serial >= FIRST_WIDEST_SERIAL ? 17UL * MIB : 256UL * KIB);
    drawn.reply = draw_large_payload(&series, 256UL * KIB);
  }
  /* The handler of an empty request cannot know its plan. */
  drawn.answer = drawn.request.empty ? ECHO : drawn.answer;
  drawn.reply = drawn.answer == ECHO ? drawn.request : drawn.reply;
  return drawn;
}

static void release(void *label) {
  free(label);
  require(held-- > 0, "a buffer was released twice");
}

rw_buffer *payload_wrap(const payload *contents, ticket call) {
  if (contents->empty) {
    return NULL;
  }
  ticket *label = malloc(sizeof *label);
  require(label != NULL, "out of memory");
  *label = call;
  rw_bytes segments[1 + MAX_PIECES] = {{label, sizeof *label}};
  memcpy(segments + 1, contents->pieces, sizeof contents->pieces);
  held++;
  rw_buffer *buffer = rw_buffer_wrap(segments, 1 + contents->count, release, label);
  require(buffer != NULL, "out of memory");
  return buffer;
}

static bool same(rw_bytes one, rw_bytes other) {
  return one.size == other.size && memcmp(one.data, other.data, one.size) == 0;
}

bool payload_matches(const payload *contents, ticket call, const rw_buffer *buffer) {
  if (contents->empty) {
    return rw_buffer_count(buffer) == 0;
  }
  bool matches = rw_buffer_count(buffer) == 1 + contents->count &&
                 same(rw_buffer_segment(buffer, 0), (rw_bytes){&call, sizeof call});
  for (size_t i = 0; matches && i < contents->count; i++) {
    matches = same(rw_buffer_segment(buffer, 1 + i), contents->pieces[i]);
  }
  return matches;
}

long payloads_held(void) { return held; }
