/* Loops over the lists of <sys/queue.h> that, unlike its own, declare their variable. The body of a
 * _SAFE one may remove and free the current element. */
#pragma once

#include <sys/queue.h>

#define RW_EACH(each, first, next) \
  for (__typeof__ (&*(first))(each) = (first); (each); (each) = (next))
#define LIST_EACH(each, head, field) RW_EACH(each, LIST_FIRST(head), LIST_NEXT(each, field))
#define SLIST_EACH(each, head, field) RW_EACH(each, SLIST_FIRST(head), SLIST_NEXT(each, field))
#define STAILQ_EACH(each, head, field) RW_EACH(each, STAILQ_FIRST(head), STAILQ_NEXT(each, field))
#define TAILQ_EACH(each, head, field) RW_EACH(each, TAILQ_FIRST(head), TAILQ_NEXT(each, field))

#define RW_EACH_SAFE(each, first, next)                                                          \
  for (__typeof__ (&*(first))(each) = (first), each##_next; (each) && (each##_next = (next), 1); \
       (each) = each##_next)
#define LIST_EACH_SAFE(each, head, field) \
  RW_EACH_SAFE (each, LIST_FIRST(head), LIST_NEXT(each, field))
#define TAILQ_EACH_SAFE(each, head, field) \
  RW_EACH_SAFE (each, TAILQ_FIRST(head), TAILQ_NEXT(each, field))
