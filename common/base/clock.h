/* Monotonic time, deadlines and timeouts. */
#pragma once

#include <rankwire/error.h>
#include <stdbool.h>
#include <stdint.h>

/* Nanoseconds: an instant of the monotonic clock, or a span. */
typedef int64_t rw_time;

#define RW_MICROSECOND ((rw_time)1000)
#define RW_MILLISECOND (1000 * RW_MICROSECOND)
#define RW_SECOND (1000 * RW_MILLISECOND)
#define RW_NEVER INT64_MAX

rw_time rw_now(void);

/* Negative numbers and NaN give 0; more than a few decades give RW_NEVER. */
rw_time rw_span(double seconds);
double rw_seconds(rw_time span);

/* Checks a timeout that the program gave. RW_DEFAULT_TIMEOUT leaves `*span` as it is. */
RW_MUST_USE rw_status rw_timeout_resolve(double seconds, rw_time *span, rw_error *error);

/* The instant `span` from now, where RW_NEVER stays RW_NEVER. */
rw_time rw_after(rw_time span);
