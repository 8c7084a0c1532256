/* This release's version, and the features that it announces in each hello and its answer. A peer
 * ignores the bits that it does not know, and uses a feature only if both ends have it. */
#pragma once

#include "common/base/protobuf.h"

#define RW_VERSION "0.2.0"
/* The version of a peer that announces none. */
#define RW_FIRST_VERSION "0.1.0"

typedef struct rw_version {
  char text[32];
} rw_version;

/* A peer's or a saved version as short, printable text. Empty is RW_FIRST_VERSION. */
rw_version rw_version_read(upb_StringView announced);

enum {
  /* A request has a nesting depth, and a pickled call carries memory layouts. The workers of one
   * job must agree on this. */
  RW_FEATURE_CALLS_2 = 1 << 0,
  /* A request may carry metadata. */
  RW_FEATURE_METADATA = 1 << 1,
  /* The coordinator keeps launches apart, and fails a collective for all. Workers require it. */
  RW_FEATURE_LAUNCHES = 1 << 2,
  /* Large payloads may go on bulk connections. A server announces it only to the worker role. */
  RW_FEATURE_BULK = 1 << 3,

  RW_FEATURES = RW_FEATURE_CALLS_2 | RW_FEATURE_METADATA | RW_FEATURE_LAUNCHES | RW_FEATURE_BULK,
  RW_FEATURES_JOB_WIDE = RW_FEATURE_CALLS_2,
  RW_FEATURES_OF_COORDINATOR = RW_FEATURE_LAUNCHES,
};
