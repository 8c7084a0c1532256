/* The timed calls that every contender makes. */
#include "bench/calls/workload.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/memory.h"

#define WARM_UP (150 * RW_MILLISECOND)
#define MEASURED (600 * RW_MILLISECOND)

enum { SMALL = 64, MIN_SAMPLES = 3, MAX_SAMPLES = 1 << 18, DISTINCT = 4 * BENCH_SLOTS };

void bench_fail(const char *message) {
  fprintf(stderr, "%s: %s\n", program_invocation_short_name, message);
  _exit(EXIT_FAILURE);
}

bool bench_consume(rw_bytes *rest, const void *data, size_t size) {
  if (size > rest->size || memcmp(rest->data, data, size) != 0) {
    return false;
  }
  *rest = (rw_bytes){(const char *)rest->data + size, rest->size - size};
  return true;
}

/* Requests are windows onto one block of words that all differ, so a stale, crossed or reordered
 * reply is noticed, and making a request costs nothing. */
static rw_bytes request(size_t number, size_t size) {
  static uint64_t block[(BENCH_LARGEST / sizeof(uint64_t)) + DISTINCT];
  static size_t filled;
  for (; filled < (size / sizeof(uint64_t)) + DISTINCT; filled++) {
    block[filled] = (filled + 1) * UINT64_C(0x9e3779b97f4a7c15);
  }
  return (rw_bytes){&block[number % DISTINCT], size};
}

static void check(const bench_echo *echo, size_t slot, rw_bytes sent) {
  bench_require(echo->take(echo->context, slot, sent), "a reply differs from its request");
}

static double time_call(const bench_echo *echo, size_t size) {
  static size_t calls;
  rw_bytes sent = request(calls++, size);
  rw_time start = rw_now();
  echo->call(echo->context, sent);
  rw_time took = rw_now() - start;
  check(echo, 0, sent);
  return rw_seconds(took);
}

static int by_value(const void *left, const void *right) {
  double a = *(const double *)left;
  double b = *(const double *)right;
  return (a > b) - (a < b);
}

typedef struct percentiles {
  double p50;
  double p99;
} percentiles;

static percentiles time_calls(const bench_echo *echo, size_t size) {
  static double samples[MAX_SAMPLES];
  time_call(echo, size); /* The first may have to connect. */
  for (rw_time end = rw_after(WARM_UP); rw_now() < end;) {
    time_call(echo, size);
  }
  size_t count = 0;
  rw_time end = rw_after(MEASURED);
  while (count < MIN_SAMPLES || (count < MAX_SAMPLES && rw_now() < end)) {
    samples[count++] = time_call(echo, size);
  }
  qsort(samples, count, sizeof(samples[0]), by_value);
  return (percentiles){samples[count / 2], samples[count * 99 / 100]};
}

/* Keeps `depth` calls in flight for `span`: waits for the oldest, then starts another. */
static double call_rate(const bench_echo *echo, size_t depth, rw_time span) {
  rw_time start = rw_now();
  size_t started = 0;
  size_t finished = 0;
  for (; started < depth; started++) {
    echo->start(echo->context, started, request(started, SMALL));
  }
  for (; finished < started; finished++) {
    size_t slot = finished % depth;
    echo->wait(echo->context, slot);
    check(echo, slot, request(finished, SMALL));
    if (started == finished + depth && rw_now() - start < span) {
      echo->start(echo->context, slot, request(started++, SMALL));
    }
  }
  return (double)finished / rw_seconds(rw_now() - start);
}

static void pipelined(const bench_echo *echo) {
  static const size_t depths[] = {64, BENCH_SLOTS};
  for (size_t i = 0; i < RW_COUNT(depths); i++) {
    call_rate(echo, depths[i], WARM_UP);
    printf("rate_%zu %g\n", depths[i], call_rate(echo, depths[i], MEASURED));
  }
}

void bench_run(const bench_echo *echo, char **rows) {
  for (; *rows != NULL; rows++) {
    if (strcmp(*rows, "small") == 0) {
      percentiles times = time_calls(echo, SMALL);
      printf("p50 %g\np99 %g\n", times.p50, times.p99);
    } else if (strcmp(*rows, "echo1") == 0) {
      printf("echo_1mib %g\n", time_calls(echo, RW_MIB).p50);
    } else if (strcmp(*rows, "echo64") == 0) {
      printf("echo_64mib %g\n", time_calls(echo, BENCH_LARGEST).p50);
    } else {
      bench_require(strcmp(*rows, "pipelined") == 0 && echo->start != NULL, "no such workload");
      pipelined(echo);
    }
  }
}

static rw_time processor_time(void) {
  struct timespec used;
  bench_require(clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used) == 0, "no processor clock");
  return (used.tv_sec * RW_SECOND) + used.tv_nsec;
}

static long resident_bytes(void) {
  char line[256] = "";
  FILE *file = fopen("/proc/self/statm", "re");
  bench_require(file != NULL && fgets(line, sizeof(line), file), "cannot read /proc/self/statm");
  fclose(file);
  /* The second field, in pages. */
  return strtol(line + strcspn(line, " "), NULL, 10) * sysconf(_SC_PAGESIZE);
}

void bench_idle(void) {
  sleep(1);
  rw_time start = rw_now();
  rw_time used = processor_time();
  sleep(3);
  printf("idle_cpu %g\n", (double)(processor_time() - used) / (double)(rw_now() - start));
  printf("idle_memory %ld\n", resident_bytes());
}
