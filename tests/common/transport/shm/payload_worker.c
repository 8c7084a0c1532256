/* The scripted worker, with commands that send, hold and check large payloads. A payload has two
 * segments: its seed, and then words that follow from the seed. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/support/worker/worker.h"

enum { MAX_HELD = 1024 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static rw_buffer *held[MAX_HELD];
static size_t held_count;
static atomic_int whole_count;
static atomic_int broken_count;
static atomic_int large_replies;

static size_t trap_offset = SIZE_MAX; /* in the next payload that is made */
static char *trap;
static size_t page_size;
static int to_child = -1;

static uint64_t word_at(uint64_t seed, size_t index) { return (seed << 40U) + index + 1; }

static uint64_t seed_of(const rw_buffer *payload) {
  return *(const uint64_t *)rw_buffer_segment(payload, 0).data;
}

static void write_pattern(rw_buffer *payload, uint64_t seed) {
  rw_bytes body = rw_buffer_segment(payload, 1);
  *(uint64_t *)rw_buffer_segment(payload, 0).data = seed;
  for (size_t i = 0; i < body.size / sizeof seed; i++) {
    ((uint64_t *)body.data)[i] = word_at(seed, i);
  }
}

static bool is_whole(const rw_buffer *payload) {
  rw_bytes body = rw_buffer_segment(payload, 1);
  uint64_t seed = seed_of(payload);
  uint64_t differences = 0;
  for (size_t i = 0; i < body.size / sizeof seed; i++) {
    differences |= ((const uint64_t *)body.data)[i] ^ word_at(seed, i);
  }
  return body.size > 0 && differences == 0;
}

/* "SEED@ADDRESS", or "broken". */
static void describe(const rw_buffer *payload, char *out, size_t size) {
  (void)snprintf(out, size, is_whole(payload) ? "%lu@%p" : "broken", seed_of(payload),
                 rw_buffer_segment(payload, 1).data);
}

static void stop_at_trap(int number) {
  (void)signal(number, SIG_DFL);
  (void)raise(SIGSTOP);
  // NOLINTNEXTLINE(bugprone-signal-handler,cert-sig30-c,cert-msc54-cpp): a bare system call.
  (void)mprotect(trap, page_size, PROT_READ | PROT_WRITE);
}

static rw_buffer *make(size_t size, uint64_t seed) {
  page_size = (size_t)getpagesize();
  char *memory = aligned_alloc(page_size, (2 + (size / page_size)) * page_size);
  rw_bytes segments[] = {{memory, sizeof seed}, {memory + page_size, size}};
  rw_buffer *payload = rw_buffer_wrap(segments, 2, free, memory);
  write_pattern(payload, seed);
  if (trap_offset < size) {
    trap = memory + ((1 + (trap_offset / page_size)) * page_size);
    trap_offset = SIZE_MAX;
    (void)signal(SIGSEGV, stop_at_trap);
    (void)mprotect(trap, page_size, PROT_NONE);
  }
  return payload;
}

static void hold(rw_buffer *payload) {
  pthread_mutex_lock(&lock);
  if (held_count == MAX_HELD) {
    abort();
  }
  held[held_count++] = rw_buffer_ref(payload);
  pthread_mutex_unlock(&lock);
}

static void check(rw_call *call, void *keeps) {
  char text[64];
  describe(rw_call_request(call), text, sizeof text);
  ++*(strcmp(text, "broken") == 0 ? &broken_count : &whole_count);
  if (keeps != NULL) {
    hold(rw_call_request(call));
  }
  rw_buffer *reply = rw_buffer_copy(text, strlen(text));
  rw_call_reply(call, reply);
  rw_buffer_unref(reply);
}

static void tell_count(rw_call *call, void *count) {
  char text[16];
  int size = snprintf(text, sizeof text, "%d", *(atomic_int *)count);
  rw_buffer *reply = rw_buffer_copy(text, (size_t)size);
  rw_call_reply(call, reply);
  rw_buffer_unref(reply);
}

static void reply_large(rw_call *call, void *context) {
  static char zeros[4 << 20];
  large_replies++;
  rw_buffer *reply = rw_buffer_wrap(&(rw_bytes){zeros, sizeof zeros}, 1, NULL, context);
  rw_call_reply(call, reply);
  rw_buffer_unref(reply);
}

static rw_status serve(rw_error *error) {
  rw_server *server = rw_agent_server(worker_agent);
  bool failed = rw_server_register(server, "check", check, NULL, error) ||
                rw_server_register(server, "keep", check, (void *)held, error) ||
                rw_server_register(server, "checked", tell_count, &whole_count, error) ||
                rw_server_register(server, "large", reply_large, NULL, error) ||
                rw_server_register(server, "replied", tell_count, &large_replies, error);
  return failed ? error->code : RW_OK;
}

static rw_status pile(rw_error *error) {
  rw_target to = worker_target();
  rw_status status = RW_OK;
  for (long left = worker_number(); status == RW_OK && left > 0; left--) {
    status = rw_client_start(rw_agent_client(worker_agent), to, "large", NULL, RW_DEFAULT_TIMEOUT,
                             NULL, NULL, NULL, error);
  }
  return status;
}

static rw_status post_one(rw_target to, const char *function, size_t size, uint64_t seed,
                          rw_error *error) {
  rw_buffer *request = make(size, seed);
  rw_buffer *reply = NULL;
  rw_status status = rw_client_call(rw_agent_client(worker_agent), to, function, request,
                                    RW_DEFAULT_TIMEOUT, &reply, error);
  rw_bytes text = rw_buffer_segment(reply, 0);
  if (rw_buffer_count(reply) == 2) {
    hold(reply);
  } else {
    worker_answer("%.*s ", (int)text.size, (const char *)text.data);
  }
  rw_buffer_unref(reply);
  rw_buffer_unref(request);
  return status;
}

static rw_status send_payloads(rw_error *error) {
  rw_target to = worker_target();
  const char *function = worker_word();
  size_t size = (size_t)worker_number();
  long first = worker_number();
  long count = worker_number();
  rw_status status = RW_OK;
  for (long seed = first; status == RW_OK && seed < first + count; seed++) {
    status = post_one(to, function, size, (uint64_t)seed, error);
  }
  return status;
}

static rw_status list(rw_error *error) {
  (void)error;
  pthread_mutex_lock(&lock);
  for (size_t i = 0; i < held_count; i++) {
    char text[64];
    describe(held[i], text, sizeof text);
    worker_answer("%s ", text);
  }
  pthread_mutex_unlock(&lock);
  return RW_OK;
}

static void rewrite_all(uint64_t seed) {
  for (size_t i = 0; i < held_count; i++) {
    write_pattern(held[i], seed);
  }
}

static rw_status rewrite(rw_error *error) {
  (void)error;
  pthread_mutex_lock(&lock);
  rewrite_all((uint64_t)worker_number());
  pthread_mutex_unlock(&lock);
  return RW_OK;
}

static rw_status drop(rw_error *error) {
  (void)error;
  pthread_mutex_lock(&lock);
  for (size_t spared = (size_t)worker_number(); held_count > spared;) {
    rw_buffer_unref(held[--held_count]);
  }
  pthread_mutex_unlock(&lock);
  return RW_OK;
}

static rw_status report_totals(rw_error *error) {
  (void)error;
  worker_answer("%d whole, %d broken", whole_count, broken_count);
  return RW_OK;
}

static rw_status set_trap(rw_error *error) {
  (void)error;
  trap_offset = (size_t)worker_number();
  return RW_OK;
}

static void obey_parent(int line) {
  for (uint64_t seed = 0; read(line, &seed, sizeof seed) == sizeof seed && seed != 0;) {
    char text[64] = "";
    describe(held[0], text, sizeof text);
    rewrite_all(seed);
    (void)send(line, text, sizeof text, 0);
  }
  while (held_count > 0) {
    rw_buffer_unref(held[--held_count]);
  }
  _exit(EXIT_SUCCESS);
}

static rw_status fork_child(rw_error *error) {
  int ends[2];
  pid_t child = socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0 ? fork() : -1;
  if (child < 0) {
    return worker_fail(error, "cannot fork");
  }
  close(ends[child != 0]);
  if (child == 0) {
    obey_parent(ends[1]);
  }
  to_child = ends[0];
  worker_answer("%d", child);
  return RW_OK;
}

static rw_status ask_child(rw_error *error) {
  uint64_t seed = (uint64_t)worker_number();
  char text[64] = "";
  if (send(to_child, &seed, sizeof seed, MSG_NOSIGNAL) < 0 ||
      read(to_child, text, sizeof text) != (seed == 0 ? 0 : (ssize_t)sizeof text)) {
    return worker_fail(error, "the child has died");
  }
  worker_answer("%s", text);
  return RW_OK;
}

/* A change of user would otherwise close /proc/PID/fd even to the new one. */
static rw_status become(rw_error *error) {
  uid_t user = (uid_t)worker_number();
  return setgid(user) == 0 && setuid(user) == 0 && prctl(PR_SET_DUMPABLE, 1) == 0
             ? RW_OK
             : worker_fail(error, "cannot change the user");
}

static rw_status open_path(rw_error *error) {
  FILE *file = fopen(worker_word(), "re");
  return file != NULL && fclose(file) == 0 ? RW_OK : worker_fail(error, "%s", strerror(errno));
}

const worker_command worker_more_commands[] = {
    {"serve", serve}, /* "check" describes its request, and "keep" also holds it */
    {"send_payloads",
     send_payloads},      /* WORKER FUNCTION SIZE SEED COUNT: a payload that comes back is held */
    {"pile", pile},       /* WORKER COUNT: starts calls that have large replies */
    {"held", list},       /* describes each */
    {"rewrite", rewrite}, /* SEED: all that are held */
    {"drop", drop},       /* [SPARED]: the first so many stay */
    {"totals", report_totals},
    {"trap", set_trap}, /* OFFSET: we stop when that byte of the next payload is read */
    {"fork", fork_child},
    {"child", ask_child}, /* SEED: it describes the first payload and rewrites all; 0 ends it */
    {"become", become},   /* USER */
    {"open", open_path},  /* PATH */
    {NULL, NULL},
};
