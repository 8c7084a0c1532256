/* Encodes and decodes the runs of workers in a Table message. */
#include "common/membership/rows.h"

#include <string.h>

#include "common/base/error.h"
#include "common/membership/proto_conversions.h"

/* "worker9" becomes "worker10", and "w09" becomes "w10". False if no name follows it. */
static bool increment_name(char name[RW_MAX_NAME + 1]) {
  size_t size = strlen(name);
  size_t at = size;
  for (; at > 0 && name[at - 1] == '9'; at--) {
    name[at - 1] = '0';
  }
  if (at > 0 && name[at - 1] >= '0' && name[at - 1] < '9') {
    name[at - 1]++;
    return true;
  }
  if (at == size || size == RW_MAX_NAME) {
    return false;
  }
  name[at] = '1';
  name[size] = '0';
  name[size + 1] = '\0';
  return true;
}

static bool advance(rw_worker_row *row) {
  rw_worker_info *info = &row->info;
  if (info->rank < 0 || info->rank >= RW_MAX_WORLD) {
    return false;
  }
  info->rank++;
  row->group_rank += row->group_rank != RW_NO_RANK;
  return increment_name(info->name);
}

static bool is_alike(const rw_worker_row *a, const rw_worker_row *b) {
  return a->info.rank == b->info.rank && a->info.state == b->info.state &&
         strcmp(a->info.name, b->info.name) == 0 && strcmp(a->info.ip, b->info.ip) == 0 &&
         strcmp(a->cause, b->cause) == 0 && strcmp(a->group, b->group) == 0 &&
         (a->group[0] == '\0' || (a->group_rank == b->group_rank && a->inherited == b->inherited));
}

void rw_rows_write(rw_row_writer *writer, const rw_worker_row *row) {
  upb_Arena *arena = writer->arena;
  if (writer->run != NULL && is_alike(&writer->next, row)) {
    rankwire_v1_Run_add_ports(writer->run, row->info.port, arena);
    rankwire_v1_Run_add_incarnations(writer->run, row->incarnation, arena);
  } else {
    writer->run = rankwire_v1_Table_add_runs(writer->table, arena);
    rw_worker_to_wire(row, rankwire_v1_Run_mutable_first(writer->run, arena), arena);
    writer->next = *row;
  }
  if (!advance(&writer->next)) {
    writer->run = NULL;
  }
}

const rw_worker_row *rw_rows_read(rw_row_reader *reader, rw_error *error) {
  size_t run_count = 0;
  const rankwire_v1_Run *const *runs = rankwire_v1_Table_runs(reader->table, &run_count);
  error->code = RW_OK;
  if (reader->run == run_count) {
    return NULL;
  }
  const rankwire_v1_Run *run = runs[reader->run];
  size_t others = 0;
  size_t incarnation_count = 0;
  const uint32_t *ports = rankwire_v1_Run_ports(run, &others);
  const uint64_t *incarnations = rankwire_v1_Run_incarnations(run, &incarnation_count);
  size_t at = reader->offset++;
  if (!rankwire_v1_Run_has_first(run) || others != incarnation_count ||
      (at > 0 && (ports[at - 1] == 0 || ports[at - 1] > UINT16_MAX || !advance(&reader->row)))) {
    rw_fail(error, RW_INVALID_ARGUMENT, "run %zu of its workers is malformed", reader->run);
    return NULL;
  }
  if (at > 0) {
    reader->row.info.port = (uint16_t)ports[at - 1];
    reader->row.incarnation = incarnations[at - 1];
  } else if (rw_worker_from_wire(rankwire_v1_Run_first(run), &reader->row, error) != RW_OK) {
    return NULL;
  }
  if (at == others) {
    reader->run++;
    reader->offset = 0;
  }
  return &reader->row;
}
