/* The loops of BSD's <sys/queue.h> that glibc lacks, whose body may remove and free `each`. They
 * declare `each`. */
#pragma once

#include <sys/queue.h>

#define LIST_FOREACH_SAFE(each, head, field)                               \
  for (__typeof__(LIST_FIRST(head))(each) = LIST_FIRST(head), each##_next; \
       (each) != NULL && (each##_next = LIST_NEXT(each, field), 1); (each) = each##_next)

#define TAILQ_FOREACH_SAFE(each, head, field)                                \
  for (__typeof__(TAILQ_FIRST(head))(each) = TAILQ_FIRST(head), each##_next; \
       (each) != NULL && (each##_next = TAILQ_NEXT(each, field), 1); (each) = each##_next)
