/* What each kind of flood sends. */
#pragma once

#include "proto/coordinator.upb.h"

/* Who sends a message, and which of its stream's it is. */
typedef struct sender {
  uint64_t job;
  int32_t rank;
  uint16_t port; /* on loopback, where the coordinator may probe for the worker */
  uint64_t step;
} sender;

typedef struct flood {
  const char *name;
  /* Streams in each job. Only rank 0 reads its answers, to count refusals, and none confirms any.
   */
  int32_t streams;
  int32_t world_size;
  uint64_t most_jobs; /* 0 for no limit */
  /* Its workers say Hello and hang up, but their port stays open. They are in one job that waits
   * long for them; only the last is in another, which wants heartbeats often. */
  bool goes_offline;
  /* All but the first job's stream are calls of GetStatus, which ask for that job. */
  bool asks_status;
  /* Fills a request in, and returns whether the ballast is to follow it. NULL: only Hellos. */
  bool (*request)(const sender *from, rankwire_v1_Request *request, upb_Arena *arena);
  /* The large part of a request, which is encoded once and shared by all streams. May be NULL. */
  void (*ballast)(rankwire_v1_StoreRequest *store, upb_Arena *arena);
} flood;

/* A message in two pieces: protobuf reads one after the other as one with the fields of both. */
typedef struct message {
  upb_StringView head;
  bool with_ballast;
} message;

/* NULL if there is none of that name. */
const flood *flood_named(const char *name);

/* These are encoded in `arena`. A head is empty when the stream has no more to send. */
upb_StringView flood_ballast(const flood *kind, upb_Arena *arena);
message flood_message(const flood *kind, const sender *from, upb_Arena *arena);
upb_StringView flood_status_request(upb_Arena *arena);
