/* The commands that fill in the options of the next agent. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/worker/worker.h"

rw_options worker_options = RW_OPTIONS_INIT;

static rw_worker_table *peers;

static struct {
  const char *key;
  const char **text;
  int32_t *number;
  double *seconds;
  uint64_t *bytes;
  char value[1024];
} fields[] = {
    {"name", .text = &worker_options.name},
    {"job", .text = &worker_options.job},
    {"master", .text = &worker_options.master},
    {"coordinator", .text = &worker_options.coordinator},
    {"listen", .text = &worker_options.listen},
    {"secret", .text = &worker_options.secret},
    {"certs", .text = &worker_options.certs},
    {"rank", .number = &worker_options.rank},
    {"world_size", .number = &worker_options.world_size},
    {"threads", .number = &worker_options.threads},
    {"join_timeout", .seconds = &worker_options.join_timeout},
    {"connect_timeout", .seconds = &worker_options.connect_timeout},
    {"close_wait", .seconds = &worker_options.close_wait},
    {"heartbeat_timeout", .seconds = &worker_options.heartbeat_timeout},
    {"max_payload", .bytes = &worker_options.max_payload},
    {"max_client_payload", .bytes = &worker_options.max_client_payload},
};

static bool set_option(const char *key, const char *value) {
  for (size_t i = 0; i < sizeof fields / sizeof fields[0]; i++) {
    if (strcmp(key, fields[i].key) != 0) {
      continue;
    }
    if (fields[i].text != NULL) {
      (void)snprintf(fields[i].value, sizeof fields[i].value, "%s", value);
      *fields[i].text = fields[i].value;
    } else if (fields[i].number != NULL) {
      *fields[i].number = (int32_t)strtol(value, NULL, 10);
    } else if (fields[i].seconds != NULL) {
      *fields[i].seconds = strtod(value, NULL);
    } else {
      *fields[i].bytes = strtoull(value, NULL, 10);
    }
    return true;
  }
  return false;
}

rw_status worker_set(rw_error *error) {
  for (char *value = worker_word(); value[0] != '\0'; value = worker_word()) {
    const char *key = strsep(&value, "=");
    bool variable = key[0] >= 'A' && key[0] <= 'Z';
    if (value == NULL || !(variable ? setenv(key, value, 1) == 0 : set_option(key, value))) {
      return worker_fail(error, "cannot set \"%s\"", key);
    }
  }
  return RW_OK;
}

rw_status worker_peer(rw_error *error) {
  if (peers == NULL) {
    peers = rw_worker_table_create();
    worker_options.workers = peers;
  }
  const char *name = worker_word();
  rw_rank rank = (rw_rank)worker_number();
  return rw_worker_table_add(peers, name, rank, worker_word(), error);
}

void worker_free_settings(void) {
  if (peers != NULL) {
    rw_worker_table_destroy(peers);
  }
}
