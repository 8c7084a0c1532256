/* The scripted worker's commands that exchange ids. It links with no NCCL and no driver. */
#include <stdlib.h>
#include <string.h>

#include "tests/gpu/rings/worker/words.h"

/* Gives "SIZE:BYTES" for each id, of which the first 32 bytes hold a real one's key and address. */
static rw_status unique_ids(rw_error *error) {
  rw_ring ring = worker_ring();
  size_t count = (size_t)worker_number();
  rw_buffer *ids = NULL;
  rw_status status = rw_nccl_unique_ids(worker_agent, ring, count, worker_seconds(), &ids, error);
  for (size_t i = 0; i < rw_buffer_count(ids); i++) {
    rw_bytes id = rw_buffer_segment(ids, i);
    worker_answer("%s%zu:", i == 0 ? "" : " ", id.size);
    for (size_t at = 0; at < id.size && at < 32; at++) {
      worker_answer("%02x", ((const unsigned char *)id.data)[at]);
    }
  }
  rw_buffer_unref(ids);
  return status;
}

static char pattern(char letter, size_t at) { return (char)(letter + (at % 251)); }

/* "SIZE" and the letter that the bytes were made from, or "?" if they were not. */
static void describe(rw_bytes id) {
  const char *bytes = id.data;
  size_t good = 0;
  while (good < id.size && bytes[good] == pattern(bytes[0], good)) {
    good++;
  }
  worker_answer("%zu%.*s", id.size, id.size > 0, good == id.size ? bytes : "?");
}

/* From a word "SIZE LETTER,...", such as "128a,0b". */
static rw_buffer *make_ids(char *list) {
  rw_bytes ids[8];
  size_t count = 0;
  size_t total = 0;
  char letters[8];
  for (char *item = NULL; count < 8 && (item = strsep(&list, ",")) != NULL && *item != '-';) {
    ids[count].size = strtoul(item, &item, 10);
    total += ids[count].size;
    letters[count++] = *item;
  }
  char *memory = malloc(total + 1);
  char *next = memory;
  for (size_t i = 0; i < count; i++) {
    ids[i].data = next;
    for (size_t at = 0; at < ids[i].size; at++) {
      *next++ = pattern(letters[i], at);
    }
  }
  return rw_buffer_wrap(ids, count, free, memory);
}

static rw_status share(rw_error *error) {
  rw_ring ring = worker_ring();
  rw_buffer *own = make_ids(worker_word());
  rw_buffer *ids = NULL;
  rw_status status = rw_ring_share_ids(worker_agent, ring, own, worker_seconds(), &ids, error);
  rw_buffer_unref(own);
  for (size_t i = 0; i < rw_buffer_count(ids); i++) {
    worker_answer("%s", i == 0 ? "" : ",");
    describe(rw_buffer_segment(ids, i));
  }
  rw_buffer_unref(ids);
  return status;
}

static rw_status call_as_client(rw_error *error) {
  rw_client *client = NULL;
  rw_status status = rw_client_create(&worker_options, &client, error);
  if (status == RW_OK) {
    status =
        rw_client_call(client, rw_to_rank(0), worker_word(), NULL, RW_DEFAULT_TIMEOUT, NULL, error);
    rw_client_destroy(client);
  }
  return status;
}

static rw_status try_comm(rw_error *error) {
  rw_comm *comm = NULL;
  rw_status status = rw_comm_create(worker_agent, rw_ring_of_all(0), RW_DEFAULT_DEVICE,
                                    RW_DEFAULT_TIMEOUT, &comm, error);
  if (status == RW_OK) {
    rw_comm_destroy(comm);
  }
  return status;
}

static rw_status default_device(rw_error *error) {
  int device = 0;
  rw_status status = rw_cuda_default_device(worker_agent, &device, error);
  worker_answer("%d", device);
  return status;
}

const worker_command worker_more_commands[] = {
    {"ids", unique_ids},             /* RING COUNT [TIMEOUT] */
    {"share", share},                /* RING IDS [TIMEOUT], where "-" is no ids */
    {"client-call", call_as_client}, /* FUNCTION: of rank 0 of the given table, with no agent */
    {"try-comm", try_comm},
    {"default-device", default_device},
    {NULL, NULL},
};
