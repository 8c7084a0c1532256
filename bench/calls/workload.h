/* The workloads, shared so that every contender is driven and timed by the same code. Each prints
 * its figures as lines of "name value", in seconds or calls a second. */
#pragma once

#include <rankwire/buffer.h>
#include <stdbool.h>

enum { BENCH_SLOTS = 256, BENCH_LARGEST = 64 << 20 };

/* An echo service as its caller sees it. A slot holds one call, and then its reply. Requests stay
 * valid and unchanged until the process ends. A function that fails ends the process. */
typedef struct bench_echo {
  /* Makes a call in slot 0 and waits for its reply. */
  void (*call)(void *context, rw_bytes request);
  void (*start)(void *context, size_t slot, rw_bytes request);
  void (*wait)(void *context, size_t slot);
  /* Releases the slot's reply, and returns whether it was `expected`. */
  bool (*take)(void *context, size_t slot, rw_bytes expected);
  void *context;
} bench_echo;

/* Runs the workloads named in `rows`, which ends with NULL: small, pipelined, echo1 or echo64. Only
 * pipelined needs `start` and `wait`. */
void bench_run(const bench_echo *echo, char **rows);

/* Sleeps, and prints this process's resident bytes and the share of a core that it used. */
void bench_idle(void);

_Noreturn void bench_fail(const char *message);

static inline void bench_require(bool condition, const char *message) {
  if (!condition) {
    bench_fail(message);
  }
}

/* If `rest` starts with these bytes, moves past them and returns true. */
bool bench_consume(rw_bytes *rest, const void *data, size_t size);
