/* Runs the agents and the tasks of team.h on threads of the test's process. */
#include "tests/agent/coordination/team.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/port.h"

typedef struct member_thread {
  pthread_t thread;
  sem_t posted;
  task *current; /* NULL ends the thread */
} member_thread;

rw_agent *agents[MAX_MEMBERS];
const char *master;
rw_error error;

static member_thread threads[MAX_MEMBERS];
static task *tasks;
static rw_buffer *buffers[64];
static size_t buffer_count;

static void *run_task(void *argument) {
  task *self = argument;
  self->thread_id = gettid();
  self->status = self->run(self);
  self->done = true;
  return NULL;
}

static void *serve_tasks(void *argument) {
  member_thread *self = argument;
  while (sem_wait(&self->posted) == 0 && self->current != NULL) {
    run_task(self->current);
  }
  return NULL;
}

rw_options team_options(void) {
  rw_options options = RW_OPTIONS_INIT;
  options.secret = "a secret that only these tests know";
  options.join_timeout = 30;
  options.call_timeout = 30;
  options.heartbeat_timeout = 3600;
  return options;
}

rw_options placed(rw_options options, int member, int size) {
  if (master == NULL) {
    master = port_reserve();
  }
  options.master = master;
  options.rank = member;
  options.world_size = size;
  return options;
}

void member_create(int member, rw_options options) {
  ASSERT_OK(rw_agent_create(&options, &agents[member], &error));
  sem_init(&threads[member].posted, 0, 0);
  cr_assert_eq(pthread_create(&threads[member].thread, NULL, serve_tasks, &threads[member]), 0);
}

void member_destroy(int member) {
  threads[member].current = NULL;
  sem_post(&threads[member].posted);
  pthread_join(threads[member].thread, NULL);
  rw_agent_destroy(agents[member]);
  agents[member] = NULL;
}

void team_start(int size, rw_options options) {
  for (int member = 0; member < size; member++) {
    member_create(member, placed(options, member, size));
  }
  ALL(do_start);
}

void team_destroy(void) {
  for (const task *each = tasks; each != NULL; each = each->next) {
    if (!each->done) {
      return; /* The test has failed, and this task still uses its agent. */
    }
  }
  for (int member = MAX_MEMBERS - 1; member >= 0; member--) {
    if (agents[member] != NULL) {
      member_destroy(member);
    }
  }
  while (tasks != NULL) {
    task *ended = tasks;
    tasks = ended->next;
    if (ended->thread != 0) {
      pthread_join(ended->thread, NULL);
    }
    rw_buffer_unref(ended->result);
    free(ended);
  }
  while (buffer_count > 0) {
    rw_buffer_unref(buffers[--buffer_count]);
  }
}

task *task_begin(int member, bool aside, const task *plan) {
  task *started = memcpy(RW_NEW(task), plan, sizeof *plan);
  started->agent = plan->in_group ? rw_agent_group(agents[member]) : agents[member];
  started->next = tasks;
  tasks = started;
  if (aside) {
    cr_assert_eq(pthread_create(&started->thread, NULL, run_task, started), 0);
  } else {
    threads[member].current = started;
    sem_post(&threads[member].posted);
  }
  return started;
}

void run_on_all(const task *plan) {
  task *started[MAX_MEMBERS];
  int count = 0;
  for (int member = 0; member < MAX_MEMBERS; member++) {
    if (agents[member] != NULL) {
      started[count++] = task_begin(member, false, plan);
    }
  }
  for (int i = 0; i < count; i++) {
    ASSERT_OK(finish(started[i]));
  }
}

rw_status finish(task *started) {
  WAIT_UNTIL(started->done, "a task to end") {}
  error = started->error;
  return started->status;
}

static bool sleeps(int thread_id) {
  char line[256] = "";
  FILE *stat = fopen(text("/proc/self/task/%d/stat", thread_id), "re");
  if (stat == NULL) {
    return false;
  }
  bool asleep = fgets(line, sizeof line, stat) != NULL && strstr(line, ") S ") != NULL;
  (void)fclose(stat);
  return asleep;
}

/* A request that follows the task's on the same stream proves that it has arrived. The first sleep
 * may be on a lock, which the first such request then has to pass too. */
void await_waiting(task *started) {
  for (int i = 0; i < 2; i++) {
    WAIT_UNTIL(started->done || sleeps(started->thread_id), "a task to block") {}
    ASSERT_OK(rw_store_key_count(rw_agent_store(started->agent), NULL, &error));
  }
  cr_assert_not(started->done, "it did not wait: %s", started->error.message);
}

rw_status do_start(task *self) { return rw_agent_start(self->agent, &self->error); }

rw_status do_shutdown(task *self) {
  return rw_agent_shutdown(self->agent, self->timeout, &self->error);
}

rw_status do_leave(task *self) { return rw_agent_leave(self->agent, &self->error); }

rw_status do_regroup(task *self) {
  return rw_agent_regroup(self->agent, self->number, self->timeout, &self->generation,
                          &self->error);
}

rw_status do_barrier(task *self) {
  return rw_agent_barrier(self->agent, self->name, self->timeout, &self->error);
}

rw_status do_all_gather(task *self) {
  return rw_agent_all_gather(self->agent, self->name, self->value, self->timeout, &self->result,
                             &self->error);
}

rw_status do_broadcast(task *self) {
  return rw_agent_broadcast(self->agent, self->name, self->number, self->value, self->timeout,
                            &self->result, &self->error);
}

const char *table_of(int member) {
  rw_worker_info rows[MAX_MEMBERS];
  size_t count = rw_worker_table_all(rw_agent_workers(agents[member]), rows, MAX_MEMBERS);
  const char *table = "";
  for (size_t i = 0; i < count; i++) {
    cr_assert_eq(rows[i].rank, (rw_rank)i);
    table = text("%s%s%s:%s", table, i == 0 ? "" : " ", rows[i].name,
                 rw_worker_state_name(rows[i].state));
  }
  return table;
}

rw_worker_state state_of(int member, rw_rank rank) {
  rw_worker_info info;
  ASSERT_OK(rw_worker_table_by_rank(rw_agent_workers(agents[member]), rank, &info, &error));
  return info.state;
}

rw_bytes bytes_of(const char *string) { return (rw_bytes){string, strlen(string)}; }

static rw_buffer *keep(rw_buffer *buffer) {
  cr_assert(buffer != NULL && buffer_count < RW_COUNT(buffers));
  buffers[buffer_count++] = buffer;
  return buffer;
}

rw_buffer *buffer_of(const char *string) { return keep(rw_buffer_copy(string, strlen(string))); }

rw_buffer *noise(size_t size, unsigned seed) {
  uint8_t *data = malloc(size);
  if (data == NULL) {
    abort();
  }
  for (size_t i = 0; i < size; i++) {
    seed = (seed * 1664525) + 1013904223;
    data[i] = (uint8_t)(seed >> 24);
  }
  return keep(rw_buffer_wrap(&(rw_bytes){data, size}, 1, free, data));
}

const char *text_of(const rw_buffer *buffer) {
  const char *joined = "";
  for (size_t i = 0; i < rw_buffer_count(buffer); i++) {
    rw_bytes segment = rw_buffer_segment(buffer, i);
    joined =
        text("%s%s%.*s", joined, i == 0 ? "" : "|", (int)segment.size, (const char *)segment.data);
  }
  return joined;
}

bool same_bytes(rw_bytes left, rw_bytes right) {
  return left.size == right.size && memcmp(left.data, right.data, left.size) == 0;
}

void check_status(const char *file, int line, rw_status status, rw_status code, const char *piece) {
  cr_assert(status == code && strstr(error.message, piece) != NULL,
            "%s:%d: expected %s with \"%s\", and got %s: %s", file, line, rw_status_name(code),
            piece, rw_status_name(status), status == RW_OK ? "" : error.message);
}

void check_text(const char *file, int line, const char *actual, const char *expected) {
  cr_assert(strcmp(actual, expected) == 0, "%s:%d: expected \"%s\", and got \"%s\"", file, line,
            expected, actual);
}

const char *error_ranks(void) {
  const char *list = "";
  for (uint32_t i = 0; i < error.rank_count; i++) {
    list = text("%s%s%d", list, i == 0 ? "" : " ", error.ranks[i]);
  }
  return list;
}
