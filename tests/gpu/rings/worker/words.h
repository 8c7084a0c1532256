/* What the commands about rings share. */
#ifndef RW_TESTS_GPU_RINGS_WORKER_WORDS_H
#define RW_TESTS_GPU_RINGS_WORKER_WORDS_H

#include "tests/support/worker/worker.h"

/* Takes a word "ID[:RANK,...][@ROOT]". The ranks live until the thread takes another. */
rw_ring worker_ring(void);

#endif
