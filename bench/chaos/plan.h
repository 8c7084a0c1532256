/* What a call carries and what is done with it. All of it follows from the seed and the ticket, so
 * each end can check what the other sent. */
#pragma once

#include <rankwire/rankwire.h>

#include "bench/chaos/journal.h"

enum { MAX_PIECES = 5 };

/* Serials from the first of these up name calls that are large both ways, and that nothing ends
 * early. They go to each worker in turn. From the second up, the request is large enough to be
 * striped over as many bulk connections as there can be. */
enum { FIRST_LARGE_SERIAL = 1 << 29, FIRST_WIDEST_SERIAL = 1 << 30 };

/* The ticket, and then pieces of a pattern that all processes have; or nothing at all. */
typedef struct payload {
  bool empty;
  size_t count;
  rw_bytes pieces[MAX_PIECES];
} payload;

typedef enum manner { BLOCK, CALL_BACK, CANCEL } manner;
typedef enum answer { REPLY, ECHO, FAIL, DAWDLE, KEEP, NEST } answer;

typedef struct plan {
  ticket call;
  int target;
  manner manner;
  answer answer;
  double timeout;
  /* Before a cancellation, and in a handler that dawdles. */
  double delay;
  payload request;
  payload reply;
} plan;

void plans_prepare(uint64_t seed, int workers);
plan plan_of(ticket call);

/* The next number of a series, from 0 to `bound` - 1. */
uint64_t draw(uint64_t *series, uint64_t bound);

rw_buffer *payload_wrap(const payload *contents, ticket call);
bool payload_matches(const payload *contents, ticket call, const rw_buffer *buffer);
/* How many of payload_wrap's buffers are yet to be released. */
long payloads_held(void);
