/* gRPC's process-wide settings. Each is a GRPC_ variable, and also an Abseil flag, which wins. We
 * set the flags: a change to the environment would race with getenv in the program's other threads,
 * and reach any child that they start. */
#pragma once

/* Before the first grpc_init, which reads them once. */
void rw_grpc_flags_set(void);
