/* Counts the primes below 100 million. Run it with: rankwire run -n 4 -- ./demo
 *
 * Rank 0 gives every worker a share of the range, and collects the counts through futures. To sieve
 * its share a worker needs the small primes, and asks rank 0 for them from inside its handler. */
#include <inttypes.h>
#include <rankwire/rankwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROOT = 10000, LIMIT = ROOT * ROOT, KNOWN_COUNT = 5761455, WINDOW = 1 << 16 };

typedef struct share {
  uint64_t from; /* inclusive */
  uint64_t to;   /* exclusive */
} share;

static void reply_with(rw_call *call, const void *data, size_t size) {
  rw_buffer *reply = rw_buffer_copy(data, size);
  if (reply == NULL) {
    rw_call_fail(call, RW_RESOURCE_EXHAUSTED, "out of memory");
    return;
  }
  rw_call_reply(call, reply);
  rw_buffer_unref(reply);
}

/* Copies a payload that must be one segment of `size` bytes. */
static bool unpack(const rw_buffer *payload, void *value, size_t size) {
  rw_bytes bytes = rw_buffer_segment(payload, 0);
  if (bytes.size == size) {
    memcpy(value, bytes.data, size);
  }
  return bytes.size == size;
}

/* Replies with a flag for each number below ROOT: whether it is prime. */
static void small_primes(rw_call *call, void *context) {
  (void)context;
  uint8_t prime[ROOT] = {0};
  memset(prime + 2, 1, ROOT - 2);
  for (int factor = 2; factor * factor < ROOT; factor++) {
    for (int multiple = factor * factor; multiple < ROOT; multiple += factor) {
      prime[multiple] = 0;
    }
  }
  reply_with(call, prime, sizeof prime);
}

static uint64_t sieve_window(const uint8_t *prime, uint64_t from, uint64_t to) {
  bool composite[WINDOW] = {false};
  for (uint64_t factor = 2; factor * factor < to; factor++) {
    if (!prime[factor]) {
      continue;
    }
    uint64_t first = from <= factor ? 2 * factor : (from + factor - 1) / factor * factor;
    for (uint64_t multiple = first; multiple < to; multiple += factor) {
      composite[multiple - from] = true;
    }
  }
  uint64_t count = 0;
  for (uint64_t number = from; number < to; number++) {
    count += number >= 2 && !composite[number - from];
  }
  return count;
}

static void count_primes(rw_call *call, void *context) {
  share range;
  if (!unpack(rw_call_request(call), &range, sizeof range) || range.to > LIMIT) {
    rw_call_fail(call, RW_INVALID_ARGUMENT, "count_primes takes two 64-bit bounds, up to 10^8");
    return;
  }
  /* A nested call: the caller is waiting for us, and serves this meanwhile. */
  rw_buffer *reply = NULL;
  rw_error error;
  if (rw_client_call(rw_agent_client(context), rw_to_rank(0), "small_primes", NULL,
                     RW_DEFAULT_TIMEOUT, &reply, &error) != RW_OK) {
    rw_call_fail(call, error.code, error.message);
    return;
  }
  const uint8_t *prime = rw_buffer_segment(reply, 0).data;
  uint64_t count = 0;
  for (uint64_t from = range.from; from < range.to; from += WINDOW) {
    count += sieve_window(prime, from, range.to - from < WINDOW ? range.to : from + WINDOW);
  }
  rw_buffer_unref(reply);
  reply_with(call, &count, sizeof count);
}

static void check(rw_status status, const rw_error *error) {
  if (status != RW_OK) {
    (void)fprintf(stderr, "demo: %s\n", error->message);
    exit(EXIT_FAILURE);
  }
}

static void print_workers(const rw_worker_table *table) {
  printf("RANK  NAME      IP               PORT   STATE\n");
  for (rw_rank rank = 0; rank < (rw_rank)rw_worker_table_size(table); rank++) {
    rw_worker_info worker;
    rw_error error;
    check(rw_worker_table_by_rank(table, rank, &worker, &error), &error);
    printf("%-4d  %-8s  %-15s  %-5d  %s\n", worker.rank, worker.name, worker.ip, worker.port,
           rw_worker_state_name(worker.state));
  }
}

static share share_of(size_t rank, size_t workers) {
  return (share){(uint64_t)LIMIT * rank / workers, (uint64_t)LIMIT * (rank + 1) / workers};
}

static uint64_t count_everywhere(rw_client *client, size_t workers) {
  rw_error error;
  rw_future **futures = (rw_future **)calloc(workers, sizeof(rw_future *));
  if (futures == NULL) {
    return 0;
  }
  for (size_t rank = 0; rank < workers; rank++) {
    share range = share_of(rank, workers);
    rw_buffer *request = rw_buffer_copy(&range, sizeof range);
    check(rw_client_start(client, rw_to_rank((rw_rank)rank), "count_primes", request,
                          RW_DEFAULT_TIMEOUT, NULL, NULL, &futures[rank], &error),
          &error);
    rw_buffer_unref(request);
  }
  uint64_t total = 0;
  for (size_t rank = 0; rank < workers; rank++) {
    rw_buffer *reply = NULL;
    uint64_t count = 0;
    check(rw_future_result(futures[rank], &reply, &error), &error);
    if (unpack(reply, &count, sizeof count)) {
      share range = share_of(rank, workers);
      printf("rank %zu found %" PRIu64 " primes from %" PRIu64 " to %" PRIu64 "\n", rank, count,
             range.from, range.to - 1);
      total += count;
    }
    rw_buffer_unref(reply);
    rw_future_release(futures[rank]);
  }
  free((void *)futures);
  return total;
}

int main(void) {
  rw_agent *agent = NULL;
  rw_error error;
  check(rw_agent_create(NULL, &agent, &error), &error);
  rw_server *server = rw_agent_server(agent);
  check(rw_server_register(server, "small_primes", small_primes, NULL, &error), &error);
  check(rw_server_register(server, "count_primes", count_primes, agent, &error), &error);
  check(rw_agent_start(agent, &error), &error);

  const rw_worker_table *table = rw_agent_workers(agent);
  rw_worker_info me;
  check(rw_worker_table_current(table, &me, &error), &error);
  bool right = true;
  if (me.rank == 0) {
    print_workers(table);
    uint64_t total = count_everywhere(rw_agent_client(agent), rw_worker_table_size(table));
    right = total == KNOWN_COUNT;
    printf("%" PRIu64 " primes below %d: %s\n", total, LIMIT, right ? "correct" : "WRONG");
  }

  /* The other workers come straight here, and serve until rank 0 has arrived too. */
  check(rw_agent_shutdown(agent, RW_DEFAULT_TIMEOUT, &error), &error);
  rw_agent_destroy(agent);
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
