/* What the members of a communicator know of each other's state.
 *
 * A kernel that is stopped sends undefined data as if it were good, and its peers' kernels then
 * finish. So a finished stream proves nothing, and a result is trusted only under a lease: a member
 * stops its kernels no sooner than RW_STOP_DELAY after its communicator broke, so if every member
 * was intact at some moment, whatever finishes within that delay of it is good. The root collects
 * the members' answers on demand. A message that is late or lost delays a wait, or fails it.
 *
 * The messages about a break or a close serve only to stop the others' kernels early. */
#pragma once

#include "agent/ring_member.h"
#include "gpu/watchdog.h"

/* One for each set-up. It outlives the communicator by RW_LINGER_TIME, to answer slower members. */
typedef struct rw_health rw_health;

/* Takes over `watchdog`, which stays valid until rw_health_close. */
rw_health *rw_health_open(const rw_setup *setup, rw_watchdog *watchdog);
/* The set-up has succeeded, so the other members are to hear of this one's failures. */
void rw_health_set_ready(rw_health *health);
/* Tells the other members, closes the watchdog and waits for it. */
void rw_health_close(rw_health *health);

/* Renews the lease if that is due, without waiting for the answer. It may break the watchdog. */
void rw_health_renew_lease(rw_health *health);
/* Whether no member can have stopped its kernels by `instant`. */
bool rw_health_lease_covers(rw_health *health, rw_time instant);
