#ifndef RW_COMMON_BASE_RANDOM_H
#define RW_COMMON_BASE_RANDOM_H

#include <stdint.h>

/* Tells one process, or one run of a job, from all others. Never 0. */
uint64_t rw_random_id(void);

#endif
