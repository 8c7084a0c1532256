/* One file to which every process of the soak appends what happens, so that the record outlasts a
 * kill. journal.py reads it. */
#pragma once

#include <stdint.h>

/* Names a call. Each process of the soak has a number, its life. Serials start at 1. */
typedef struct ticket {
  uint32_t life;
  uint32_t serial;
} ticket;

/* Each with the meaning of its detail. */
typedef enum event {
  STARTED,     /* the worker that is called */
  NOT_STARTED, /* the status with which the call did not start */
  RAN,         /* the worker whose handler runs; an empty request has no ticket, so that is zero */
  COMPLETED,   /* the status */
  SAW_LOST,    /* the worker that this life was told is lost */
  EMPTY,       /* none; the call that has just started has an empty request */
  HEAP,        /* none; the serial is the KiB that this life has allocated and not freed */
} event;

void journal_open(const char *path);
/* Safe from any thread. */
void journal_add(event what, ticket call, int detail);
