/* Generates the names, addresses and incarnations of a job, and checks tables against them. */
#include "bench/scale/expected_table.h"

#include <string.h>

#include "bench/faults/require.h"
#include "common/base/text.h"
#include "common/membership/rows.h"

enum { RANKS_PER_HOST = 8, HOSTS_PER_SUBNET = 250 };

struct expected_table {
  int32_t size;
  struct {
    char name[24];
    char ip[32];
  } each[];
};

/* Only its own process knows a member's port, so others check it against the incarnation. */
static uint64_t incarnation_of(rw_rank rank, uint16_t port) {
  return ((((uint64_t)rank + 1) << 16) | port) * UINT64_C(0x9e3779b97f4a7c15);
}

expected_table *expected_table_create(int32_t world_size) {
  expected_table *ranks = malloc(sizeof *ranks + ((size_t)world_size * sizeof ranks->each[0]));
  require(ranks != NULL, "no memory for the expected table");
  ranks->size = world_size;
  for (rw_rank rank = 0; rank < world_size; rank++) {
    int host = rank / RANKS_PER_HOST;
    int subnet = host / HOSTS_PER_SUBNET;
    (void)snprintf(ranks->each[rank].name, sizeof ranks->each[rank].name, "worker%d", rank);
    (void)snprintf(ranks->each[rank].ip, sizeof ranks->each[rank].ip, "127.%d.%d.%d",
                   10 + (subnet / 256), subnet % 256, 1 + (host % HOSTS_PER_SUBNET));
  }
  return ranks;
}

rw_worker_row expected_table_row(const expected_table *ranks, rw_rank rank, uint16_t port) {
  rw_worker_row row = {.info = {.rank = rank, .port = port},
                       .incarnation = incarnation_of(rank, port)};
  rw_text_copy(row.info.name, sizeof row.info.name, ranks->each[rank].name);
  rw_text_copy(row.info.ip, sizeof row.info.ip, ranks->each[rank].ip);
  return row;
}

void expected_table_check(const expected_table *ranks, const rankwire_v1_Table *table,
                          int32_t size) {
  rw_row_reader reader = {.table = table};
  rw_error error;
  rw_rank rank = 0;
  for (const rw_worker_row *row = NULL; (row = rw_rows_read(&reader, &error)) != NULL; rank++) {
    require(rank < ranks->size && row->info.rank == rank && row->info.state == RW_RUNNING &&
                row->incarnation == incarnation_of(rank, row->info.port) &&
                strcmp(row->info.name, ranks->each[rank].name) == 0 &&
                strcmp(row->info.ip, ranks->each[rank].ip) == 0,
            "a row of the table is not what its member said");
  }
  require_ok(error.code, &error);
  require(rank == size, "the table has the wrong number of rows");
}
