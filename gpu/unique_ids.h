/* NCCL's unique ids as the result of a ring's set-up. */
#pragma once

#include "agent/ring_member.h"

/* On the root: makes the ids of the set-up, unless it has them. The caller owns `*ids`. `ids` may
 * be NULL. */
RW_MUST_USE rw_status rw_setup_offer_nccl_ids(rw_setup *setup, rw_buffer **ids, rw_error *error);
