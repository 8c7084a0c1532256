/* A worker's calls and its handler. Both write to the journal, and end the process at a payload or
 * an outcome that the call's plan rules out. */
#pragma once

#include <rankwire/rankwire.h>

/* Before the agent starts. */
void traffic_serve(rw_agent *served, uint32_t own_life, int own_index);
void traffic_start(void);
/* Starts calls of a kind that plan.h names, and does not wait for them. From one thread. */
void traffic_add_large_calls(uint32_t first_serial, int count);
/* Returns when every call that was started has completed. */
void traffic_stop(void);
/* After the agent is destroyed: ends the calls that handlers kept. */
void traffic_finish(void);
