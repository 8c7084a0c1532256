/* Messages to standard error, filtered by RANKWIRE_LOG. */
#pragma once

#include <stdbool.h>

#include "common/base/error.h"

typedef enum rw_log_level { RW_LOG_ERROR, RW_LOG_WARNING, RW_LOG_INFO, RW_LOG_DEBUG } rw_log_level;

/* Sets the level of the whole process from a value of RANKWIRE_LOG. */
RW_MUST_USE rw_status rw_log_set_level(const char *name, rw_error *error);
bool rw_log_enabled(rw_log_level level);

/* Writes one line, cleaned by rw_text_clean. */
RW_PRINTF(2) void rw_log(rw_log_level level, const char *format, ...);

/* For the command: writes "rankwire: ..." as one cleaned line, whatever the level. */
RW_PRINTF(1) void rw_say(const char *format, ...);
