/* Finds the RANKWIRE_ variables that mean nothing to Rankwire, as after a typing error. */
#pragma once

/* Set by `rankwire run` for its workers: the names, with commas, that it has warned of. */
#define RW_WARNED_VARIABLE "RANKWIRE_WARNED"

/* `message` names the variable and the nearest real one. It never has the value. */
typedef void (*rw_unknown_variable_fn)(void *context, const char *name, const char *message);

/* Calls `found` for each that is set and not empty. */
void rw_unknown_variables_find(rw_unknown_variable_fn found, void *context);

/* Logs a warning for each that is not in RW_WARNED_VARIABLE, unless either function has been called
 * before in this process. */
void rw_unknown_variables_warn(void);
