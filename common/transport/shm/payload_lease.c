/* The payloads on the peer's shelf that the program holds. */
#include <sys/mman.h>

#include "common/base/buffer.h"
#include "common/transport/shm/segment_internal.h"

typedef struct rw_loan {
  rw_segment *segment;
  uint8_t *memory;
  size_t slot;
  size_t offset; /* in the region */
  size_t size;
  bool forked;   /* it is mapped privately */
  bool released; /* by this process; a child may still hold it */
  LIST_ENTRY(rw_loan) loans;
} rw_loan;

/* A received payload must behave in a fork as any other memory does. Mapped privately, and not
 * written by its sender until the last child has let go of it, it does. */
void rw_loans_before_fork(rw_segment *segment) {
  rw_loan *loan = NULL;
  LIST_FOREACH (loan, &segment->loans, loans) {
    if (!loan->forked) {
      loan->forked = true;
      rw_region_make_private(&segment->region, loan->offset, loan->size);
    }
  }
}

static void end_loan(rw_loan *loan) {
  rw_segment *segment = loan->segment;
  LIST_REMOVE(loan, loans);
  if (segment->closed) {
    rw_segment_discard(segment, loan->offset, loan->size);
  }
  segment->in->lent[loan->slot] = 0;
  segment->references--;
  free(loan);
}

static rw_loan *find_returned(const rw_segment *segment) {
  rw_loan *loan = LIST_FIRST(&segment->loans);
  while (loan != NULL &&
         // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): one that has ended is off the list.
         (!loan->released || rw_region_is_held(&segment->region, loan->offset, loan->size))) {
    loan = LIST_NEXT(loan, loans);
  }
  return loan;
}

bool rw_loans_review(rw_segment *segment, bool act) {
  bool any = find_returned(segment) != NULL;
  for (rw_loan *loan = NULL; act && (loan = find_returned(segment)) != NULL;) {
    end_loan(loan);
  }
  return any;
}

void rw_loans_sweep(rw_segment *segment) {
  for (size_t at = segment->in_shelf, end = at + RW_SHELF_SIZE; at < end;) {
    size_t gap_end = end;
    size_t next = end;
    const rw_loan *loan = NULL;
    LIST_FOREACH (loan, &segment->loans, loans) {
      if (loan->offset >= at && loan->offset < gap_end) {
        gap_end = loan->offset;
        next = gap_end + loan->size;
      }
    }
    rw_segment_discard(segment, at, gap_end - at);
    at = next;
  }
}

static void give_back(void *context) {
  rw_loan *loan = context;
  rw_segment *segment = loan->segment;
  pthread_mutex_lock(&rw_segments_lock);
  segment->references++;
  if (rw_segment_is_inherited(segment)) {
    munmap(loan->memory, loan->size);
    LIST_REMOVE(loan, loans);
    segment->references--;
    free(loan);
  } else if (loan->forked) {
    rw_region_make_shared(&segment->region, loan->offset, loan->size);
    loan->released = true;
    rw_loans_review(segment, true);
  } else {
    end_loan(loan);
  }
  rw_segment_unref_and_unlock(segment);
}

rw_buffer *rw_segment_borrow(rw_segment *segment, uint64_t token, const size_t *sizes,
                             size_t count) {
  size_t slot = token % RW_PAGE;
  size_t offset = token - slot;
  size_t size = rw_round_up(rw_buffer_room(sizes, count), RW_PAGE);
  if (size == 0 || slot >= RW_SHELF_SLOTS || offset > RW_SHELF_SIZE ||
      size > RW_SHELF_SIZE - offset) {
    return NULL;
  }
  rw_loan *loan = RW_NEW(rw_loan);
  *loan = (rw_loan){
      .segment = segment, .slot = slot, .offset = segment->in_shelf + offset, .size = size};
  loan->memory = segment->region.memory + loan->offset;
  pthread_mutex_lock(&rw_segments_lock);
  segment->references++;
  LIST_INSERT_HEAD(&segment->loans, loan, loans);
  pthread_mutex_unlock(&rw_segments_lock);
  rw_buffer *payload = rw_buffer_over(loan->memory, sizes, count, give_back, loan);
  if (payload == NULL) {
    give_back(loan);
  }
  segment->in->borrowed += rw_buffer_size(payload);
  return payload;
}
