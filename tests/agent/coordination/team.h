/* A job of real agents in the test's own process, over loopback and TLS. Member 0 hosts the
 * coordinator. Members keep their numbers when ranks change. Only the test's thread asserts. */
#pragma once

#include <criterion/criterion.h>
#include <pthread.h>
#include <rankwire/rankwire.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <string.h>

#include "common/base/memory.h"
#include "tests/support/process.h"

#define ASSERT_OK(status) check_status(__FILE__, __LINE__, status, RW_OK, "")
#define ASSERT_FAILS(status, code, piece) check_status(__FILE__, __LINE__, status, code, piece)
/* The ranks of the last error: "1 2". */
#define ASSERT_RANKS(expected) cr_assert_str_eq(error_ranks(), expected, "%s", error.message)
#define ASSERT_TEXT(actual, expected) check_text(__FILE__, __LINE__, actual, expected)

enum { MAX_MEMBERS = 6 };
/* A timeout that is meant to pass. */
#define BRIEF 0.05

extern rw_agent *agents[MAX_MEMBERS];
extern const char *master;
extern rw_error error;

/* Silence outlasts any test, so a loss that is noticed was proved. */
rw_options team_options(void);
/* Places `options` in a job of `size` at `master`, with `member` as its rank. */
rw_options placed(rw_options options, int member, int size);
void member_create(int member, rw_options options);
/* Without a shutdown, this makes it LOST. */
void member_destroy(int member);
void team_start(int size, rw_options options);
void team_destroy(void);

/* A blocking call, made on another thread. It lives until team_destroy. */
typedef struct task task;
struct task {
  rw_status (*run)(task *self);
  const char *name;
  double timeout;
  rw_buffer *value;
  int32_t number; /* a root, or a regroup's minimum */
  void *context;
  bool in_group; /* `agent` is then the handle of the member's named group */

  rw_agent *agent;
  rw_status status;
  rw_error error;
  rw_buffer *result;
  uint64_t generation;

  pthread_t thread; /* if it runs aside */
  atomic_int thread_id;
  atomic_bool done;
  task *next;
};

/* On the member's own thread, which is the one that starts its agent; one task at a time. */
#define BEGIN(member, ...) task_begin(member, false, &(task){.run = __VA_ARGS__})
/* On a new thread. */
#define BEGIN_ASIDE(member, ...) task_begin(member, true, &(task){.run = __VA_ARGS__})
#define RUN(member, ...) finish(BEGIN(member, __VA_ARGS__))
/* Every member that has an agent runs it, and must succeed. */
#define ALL(...) run_on_all(&(task){.run = __VA_ARGS__})

task *task_begin(int member, bool aside, const task *plan);
void run_on_all(const task *plan);
/* Waits, and copies the task's error to `error`. */
rw_status finish(task *started);
/* Returns once the coordinator has what the task sent, and asserts that the task still waits. */
void await_waiting(task *started);

rw_status do_start(task *self);
rw_status do_shutdown(task *self);
rw_status do_leave(task *self);
rw_status do_regroup(task *self);
rw_status do_barrier(task *self);
rw_status do_all_gather(task *self);
rw_status do_broadcast(task *self);

/* The member's table: "worker0:RUNNING worker1:LOST". */
const char *table_of(int member);
rw_worker_state state_of(int member, rw_rank rank);

rw_bytes bytes_of(const char *string);
/* These buffers live until team_destroy. */
rw_buffer *buffer_of(const char *string);
rw_buffer *noise(size_t size, unsigned seed);
/* A buffer's segments, joined by "|". */
const char *text_of(const rw_buffer *buffer);
bool same_bytes(rw_bytes left, rw_bytes right);

void check_status(const char *file, int line, rw_status status, rw_status code, const char *piece);
void check_text(const char *file, int line, const char *actual, const char *expected);
const char *error_ranks(void);
