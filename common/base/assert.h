/* Checks of our own invariants, never of input. Only builds with RW_CHECKS run them: the sanitized
 * builds of the tests. Others compile the condition and drop it. */
#pragma once

#ifndef RW_CHECKS
#define RW_CHECKS 0
#endif

#define RW_ASSERT(condition) \
  (!RW_CHECKS || (condition) ? (void)0 : rw_assertion_failed(#condition, __FILE__, __LINE__))

/* Prints the place, and aborts. */
_Noreturn void rw_assertion_failed(const char *condition, const char *file, int line);
