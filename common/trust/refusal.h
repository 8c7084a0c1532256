/* Turning gRPC's account of a failed handshake into a cause and a remedy. */
#ifndef RW_COMMON_TRUST_REFUSAL_H
#define RW_COMMON_TRUST_REFUSAL_H

#include "common/trust/folder.h"

/* Who tried to connect. At most one of the last two is set. */
typedef struct rw_dialer {
  const rw_identity *self;
  const rw_folder *folder;
  const char *secret_file;
} rw_dialer;

/* As rw_credentials_explain. */
bool rw_refusal_explain(rw_dialer dialer, const char *address, const char *details,
                        rw_error *error);

#endif
