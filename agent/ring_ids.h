/* Handing a root's ids to the members of its ring, whatever library has made them. */
#pragma once

#include "agent/ring_setup.h"

RW_MUST_USE rw_status rw_ring_check_id_count(size_t count, rw_error *error);
/* On the root: reads the outcome that stands, and takes it over. */
RW_MUST_USE rw_status rw_setup_conclude(rw_setup *setup, rw_buffer *result, rw_buffer **ids,
                                        rw_error *error);
