/* Many workers in one message. Neighbours in rank mostly share a host and a state, and have
 * consecutive names (worker9, worker10), which are stored as runs. So a worker takes about 14
 * bytes. */
#pragma once

#include "common/membership/worker_table.h"
#include "proto/coordinator.upb.h"

/* Start from {table, arena}. */
typedef struct rw_row_writer {
  rankwire_v1_Table *table;
  upb_Arena *arena;
  rankwire_v1_Run *run; /* NULL unless a worker like `next` would continue it */
  rw_worker_row next;
} rw_row_writer;

void rw_rows_write(rw_row_writer *writer, const rw_worker_row *row);

/* Start from {table}. */
typedef struct rw_row_reader {
  const rankwire_v1_Table *table;
  size_t run;
  size_t offset;
  rw_worker_row row;
} rw_row_reader;

/* The next row, which lies in the reader. NULL at the end, where the code of `error` is RW_OK, or
 * if the table is malformed. */
const rw_worker_row *rw_rows_read(rw_row_reader *reader, rw_error *error);
