/* Random ids. */
#pragma once

#include <stdint.h>

/* Tells one process, or one run of a job, from all others. Never 0. */
uint64_t rw_random_id(void);
