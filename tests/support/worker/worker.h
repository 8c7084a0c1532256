/* A worker that does as a test tells it, through the public API alone. It obeys its arguments and
 * then the lines of its standard input, and answers each with one line: "OK TEXT", or
 * "STATUS [RANKS] MESSAGE". An argument that fails ends it with status 1. main.c lists the
 * commands, and functions.c what it serves. */
#pragma once

#include <rankwire/rankwire.h>
#include <stdatomic.h>

extern rw_options worker_options;
extern rw_agent *worker_agent;
extern atomic_bool worker_leaving; /* it has called rw_agent_shutdown */

typedef struct worker_command {
  const char *name;
  rw_status (*run)(rw_error *error);
} worker_command;

/* A program that extends the worker defines this, and ends it with a NULL name. */
__attribute__((weak)) extern const worker_command worker_more_commands[];

/* Takes the next word of the command, or "" if none is left. */
char *worker_word(void);
long worker_number(void);
double worker_seconds(void);
rw_target worker_target(void);

/* Adds to the text that follows "OK". */
__attribute__((format(printf, 1, 2))) void worker_answer(const char *format, ...);
__attribute__((format(printf, 2, 3))) rw_status worker_fail(rw_error *error, const char *format,
                                                            ...);

rw_status worker_register_functions(rw_agent *agent, rw_error *error);

/* The commands that are not in main.c. */
rw_status worker_set(rw_error *error);
rw_status worker_peer(rw_error *error);
void worker_free_settings(void);
rw_status worker_default_handler(rw_error *error);
rw_status worker_barrier(rw_error *error);
rw_status worker_gather(rw_error *error);
rw_status worker_regroup(rw_error *error);
rw_status worker_add(rw_error *error);
rw_status worker_keys(rw_error *error);
rw_status worker_barriers(rw_error *error);
rw_status worker_count_until(rw_error *error);
rw_status worker_put(rw_error *error);
rw_status worker_get(rw_error *error);
rw_status worker_push(rw_error *error);
rw_status worker_pop(rw_error *error);
rw_status worker_delete(rw_error *error);
rw_status worker_publish(rw_error *error);
rw_status worker_fetch(rw_error *error);
rw_status worker_unpublish(rw_error *error);
rw_status worker_holding(rw_error *error);
rw_status worker_release(rw_error *error);
rw_status worker_hops(rw_error *error);
rw_status worker_traffic(rw_error *error);
rw_status worker_quiet(rw_error *error);
rw_status worker_cycles(rw_error *error);
rw_status worker_fork_and_use(rw_error *error);
rw_status worker_fork_and_linger(rw_error *error);
rw_status worker_fork_and_cycle(rw_error *error);
