/* What the commands about rings share. */
#pragma once

#include "tests/support/worker/worker.h"

/* Takes a word "ID[:RANK,...][@ROOT]". The ranks live until the thread takes another. */
rw_ring worker_ring(void);
