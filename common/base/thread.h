/* The library's threads. */
#pragma once

#include <pthread.h>
#include <rankwire/error.h>
#include <signal.h>

/* Starts a joinable thread that takes none of the program's signals. */
RW_MUST_USE rw_status rw_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                                      void *argument, rw_error *error);

/* The kernel's id of this thread. glibc has gettid only from 2.30. */
pid_t rw_thread_id(void);

/* Blocks the signals that are meant for the program, in this thread and in those that it starts.
 * Returns the mask to restore. */
sigset_t rw_signals_block(void);
void rw_signals_restore(const sigset_t *mask);
