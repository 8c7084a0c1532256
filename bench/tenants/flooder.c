/* Floods a coordinator on loopback for a bounded time, straight through gRPC, with none of the
 * library's restraint. It prints what it sent and how it was refused.
 * Usage: flooder PORT CERTS KIND SECONDS */
#include <arpa/inet.h>
#include <grpc/byte_buffer.h>
#include <grpc/credentials.h>
#include <grpc/grpc.h>
#include <grpc/impl/channel_arg_names.h>
#include <limits.h>
#include <pthread.h>
#include <unistd.h>

#include "bench/faults/require.h"
#include "bench/tenants/floods.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/grpc/methods.h"
#include "common/grpc/slices.h"

/* A job whose reader's stream ends is replaced, and its other streams stay until the coordinator
 * ends them. So the streams in all can be more than the active ones. */
enum { ACTIVE_STREAMS = 256, MAX_STREAMS = 1024, STREAMS_PER_CONNECTION = 8 };
enum { PART_SIZE = 128 << 10, MAX_PEM = 1 << 16, MAX_SECONDS = 60 };

typedef struct stream stream;

typedef struct operation {
  stream *of;
  void (*done)(stream *self, bool ok);
} operation;

struct stream {
  sender who;
  bool query;
  grpc_call *call;
  int pending;
  operation sent, received, ended;
  upb_StringView unsent; /* of the ballast */
  size_t whole_size;
  grpc_byte_buffer *incoming;
  grpc_metadata_array headers, trailers;
  grpc_status_code code;
  grpc_slice details;
};

static struct {
  const flood *kind;
  upb_StringView ballast;
  char target[32];
  uint16_t own_port;
  grpc_channel_credentials *credentials;
  grpc_completion_queue *queue;
  grpc_channel *shared[ACTIVE_STREAMS / STREAMS_PER_CONNECTION];
  uint64_t jobs;
  int active, open;
} run;

static struct {
  long sent, accepted, exhausted, removals, invalid;
  _Atomic long probes;
} counts;

static void start(operation *tag, const grpc_op *ops, size_t count) {
  tag->of->pending++;
  require(grpc_call_start_batch(tag->of->call, ops, count, tag, NULL) == GRPC_CALL_OK,
          "gRPC refused an operation");
}

static upb_StringView as_part(const stream *self, upb_StringView data, upb_Arena *arena) {
  rankwire_v1_Part *part = rankwire_v1_Part_new(arena);
  rankwire_v1_Part_set_whole_size(part, self->whole_size);
  rankwire_v1_Part_set_data(part, data);
  upb_StringView bytes;
  bytes.data = rankwire_v1_Part_serialize(part, arena, &bytes.size);
  return bytes;
}

/* Empty when there is no more. */
static upb_StringView next_bytes(stream *self, upb_Arena *arena) {
  if (self->unsent.size > 0) {
    upb_StringView piece = {self->unsent.data, RW_MIN(self->unsent.size, (size_t)PART_SIZE)};
    self->unsent = (upb_StringView){piece.data + piece.size, self->unsent.size - piece.size};
    return as_part(self, piece, arena);
  }
  message next = {0};
  if (!self->query) {
    next = flood_message(run.kind, &self->who, arena);
  } else if (self->who.step == 0) {
    next.head = flood_status_request(arena);
  }
  self->who.step++;
  counts.sent += next.head.size > 0;
  if (!next.with_ballast) {
    return next.head;
  }
  self->unsent = run.ballast;
  self->whole_size = next.head.size + run.ballast.size;
  return as_part(self, next.head, arena);
}

static void send_next(stream *self, bool ok) {
  if (!ok) {
    /* With answers unread, its status would never come. */
    if (self->who.rank != 0) {
      grpc_call_cancel(self->call, NULL);
    }
    return;
  }
  upb_Arena *arena = rw_arena_create();
  upb_StringView bytes = next_bytes(self, arena);
  if (bytes.size > 0) {
    grpc_slice slice = grpc_slice_from_copied_buffer(bytes.data, bytes.size);
    grpc_byte_buffer *buffer = grpc_raw_byte_buffer_create(&slice, 1);
    start(&self->sent,
          &(grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = buffer}, 1);
    grpc_byte_buffer_destroy(buffer);
    grpc_slice_unref(slice);
  }
  upb_Arena_Free(arena);
}

static void count_code(int32_t code) {
  counts.exhausted += code == GRPC_STATUS_RESOURCE_EXHAUSTED;
  counts.invalid += code == GRPC_STATUS_INVALID_ARGUMENT;
}

static void count_answer(stream *self) {
  upb_Arena *arena = rw_arena_create();
  upb_StringView bytes = rw_slices_flatten(self->incoming, arena);
  const rankwire_v1_ToWorker *answer = rankwire_v1_ToWorker_parse(bytes.data, bytes.size, arena);
  require(answer != NULL, "the coordinator sent no ToWorker");
  const rankwire_v1_Response *response = rankwire_v1_ToWorker_response(answer);
  const rankwire_v1_Failure *failure = response != NULL ? rankwire_v1_Response_failure(response)
                                                        : rankwire_v1_ToWorker_refusal(answer);
  count_code(failure == NULL ? GRPC_STATUS_OK : rankwire_v1_Failure_code(failure));
  counts.removals += rankwire_v1_ToWorker_has_removal(answer);
  if (rankwire_v1_ToWorker_has_welcome(answer)) {
    counts.accepted++;
    if (run.kind->request == NULL && !run.kind->asks_status) {
      grpc_call_cancel(self->call, NULL);
    }
  }
  upb_Arena_Free(arena);
}

static void receive(stream *self) {
  start(&self->received,
        &(grpc_op){.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &self->incoming},
        1);
}

static void on_received(stream *self, bool ok) {
  if (ok && self->incoming != NULL) {
    if (!self->query) {
      count_answer(self);
    }
    grpc_byte_buffer_destroy(self->incoming);
    receive(self);
  }
}

static void on_ended(stream *self, bool ok) {
  (void)ok;
  count_code((int32_t)self->code);
  counts.accepted += self->query && self->code == GRPC_STATUS_OK;
  run.active -= self->who.rank == 0 ? run.kind->streams : 0;
}

static void open_stream(grpc_channel *channel, int32_t rank) {
  stream *self = RW_NEW(stream);
  *self = (stream){.who = {.job = run.jobs, .rank = rank, .port = run.own_port},
                   .query = run.kind->asks_status && run.jobs > 0,
                   .sent = {self, send_next},
                   .received = {self, on_received},
                   .ended = {self, on_ended}};
  grpc_slice path =
      grpc_slice_from_static_string(self->query ? RW_PATH_GET_STATUS : RW_PATH_ATTEND);
  self->call = grpc_channel_create_call(channel, NULL, 0, run.queue, path, NULL,
                                        gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
  grpc_op ending[] = {
      {.op = GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&self->headers}},
      {.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
       .data.recv_status_on_client = {&self->trailers, &self->code, &self->details, NULL}},
  };
  start(&self->sent, &(grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA}, 1);
  start(&self->ended, ending, RW_COUNT(ending));
  if (rank == 0) {
    receive(self);
  }
  run.open++;
}

static void close_stream(stream *self) {
  grpc_metadata_array_destroy(&self->headers);
  grpc_metadata_array_destroy(&self->trailers);
  grpc_slice_unref(self->details);
  grpc_call_unref(self->call);
  free(self);
  run.open--;
}

/* A job of several streams gets a new connection. Lone streams share some. */
static void open_job(void) {
  grpc_arg arguments[] = {
      {GRPC_ARG_INTEGER, GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, {.integer = 1}},
      {GRPC_ARG_INTEGER, GRPC_ARG_ENABLE_HTTP_PROXY, {.integer = 0}},
      {GRPC_ARG_INTEGER, GRPC_ARG_ENABLE_RETRIES, {.integer = 0}},
      /* Or gRPC would take in megabytes of the answers that are to stay unread. */
      {GRPC_ARG_INTEGER, GRPC_ARG_HTTP2_BDP_PROBE, {.integer = 0}},
  };
  grpc_channel **channel = &run.shared[run.jobs % RW_COUNT(run.shared)];
  if (*channel != NULL && run.kind->streams > 1) {
    grpc_channel_destroy(*channel);
    *channel = NULL;
  }
  if (*channel == NULL) {
    *channel = grpc_channel_create(run.target, run.credentials,
                                   &(grpc_channel_args){RW_COUNT(arguments), arguments});
  }
  for (int32_t rank = 0; rank < run.kind->streams; rank++) {
    open_stream(*channel, rank);
  }
  run.active += run.kind->streams;
  run.jobs++;
}

static void flood_for(long seconds) {
  gpr_timespec end =
      gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_seconds(seconds, GPR_TIMESPAN));
  while (gpr_time_cmp(gpr_now(GPR_CLOCK_MONOTONIC), end) < 0) {
    while (run.active < ACTIVE_STREAMS && run.open + run.kind->streams <= MAX_STREAMS &&
           (run.kind->most_jobs == 0 || run.jobs < run.kind->most_jobs)) {
      open_job();
    }
    grpc_event event = grpc_completion_queue_next(run.queue, end, NULL);
    if (event.type == GRPC_OP_COMPLETE) {
      const operation *tag = event.tag;
      tag->done(tag->of, event.success != 0);
      if (--tag->of->pending == 0) {
        close_stream(tag->of);
      }
    }
  }
}

static void read_pem(const char *folder, const char *name, char text[MAX_PEM]) {
  char path[PATH_MAX];
  (void)snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "r");
  require(file != NULL && fread(text, 1, MAX_PEM - 1, file) > 0, "cannot read the certificates");
  (void)fclose(file);
}

static grpc_channel_credentials *credentials_in(const char *folder) {
  static char authority[MAX_PEM];
  static char key[MAX_PEM];
  static char chain[MAX_PEM];
  read_pem(folder, "ca.crt", authority);
  read_pem(folder, "tls.key", key);
  read_pem(folder, "tls.crt", chain);
  return grpc_ssl_credentials_create(authority, &(grpc_ssl_pem_key_cert_pair){key, chain}, NULL,
                                     NULL);
}

static void *answer_probes(void *listener) {
  for (int probe; (probe = accept(*(int *)listener, NULL, NULL)) >= 0; counts.probes++) {
    close(probe);
  }
  return NULL;
}

/* Held until the exit. For most floods nothing listens there, so a probe finds the worker gone. */
static uint16_t reserve_port(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t size = sizeof address;
  static int holder;
  holder = socket(AF_INET, SOCK_STREAM, 0);
  require(holder >= 0 && bind(holder, (struct sockaddr *)&address, size) == 0 &&
              getsockname(holder, (struct sockaddr *)&address, &size) == 0,
          "cannot reserve a port");
  pthread_t thread;
  require(!run.kind->goes_offline || (listen(holder, SOMAXCONN) == 0 &&
                                      pthread_create(&thread, NULL, answer_probes, &holder) == 0),
          "cannot answer probes");
  return ntohs(address.sin_port);
}

int main(int argc, char **argv) {
  require(argc == 5, "usage: flooder PORT CERTS KIND SECONDS");
  long seconds = strtol(argv[4], NULL, 10);
  run.kind = flood_named(argv[3]);
  require(run.kind != NULL, "there is no such kind of flood");
  require(seconds > 0 && seconds <= MAX_SECONDS, "a flood lasts from 1 to 60 seconds");
  grpc_init();
  (void)snprintf(run.target, sizeof run.target, "127.0.0.1:%ld", strtol(argv[1], NULL, 10));
  run.ballast = flood_ballast(run.kind, rw_arena_create());
  run.own_port = reserve_port();
  run.credentials = credentials_in(argv[2]);
  run.queue = grpc_completion_queue_create_for_next(NULL);
  flood_for(seconds);
  printf("sent %ld\naccepted %ld\nexhausted %ld\nremovals %ld\ninvalid %ld\n", counts.sent,
         counts.accepted, counts.exhausted, counts.removals, counts.invalid);
  printf("probes %ld\n", (long)counts.probes);
  /* It goes without a word, as a killed process does. */
  _Exit(fflush(stdout) == 0 ? EXIT_SUCCESS : EXIT_FAILURE);
}
