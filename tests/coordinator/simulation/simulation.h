/* One job on simulated time: the real coordinator core, the real state machine of each worker's
 * control streams, a faulty network between them, and a referee that sees every input and output of
 * both. Only the workers' programs are modelled. A seed decides all of it. */
#pragma once

#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "coordinator/client/protocol.h"
#include "coordinator/core/job.h"

#define HEARTBEAT_TIMEOUT (2 * RW_SECOND)
#define TICK (HEARTBEAT_TIMEOUT / 20)
#define INTERVAL (HEARTBEAT_TIMEOUT / 10)
#define LONG_OUTAGE_TIMEOUT (5 * RW_SECOND)
#define JOIN_TIMEOUT (10 * RW_SECOND)
#define CONNECT_TIMEOUT (3 * RW_SECOND / 2)
#define FAULTS_END (6 * RW_SECOND)
#define INSTANCE ((uint64_t)0x1257a9ce)

enum { MAX_WORKERS = 24, MAX_EVENTS = 4096, BULK_THRESHOLD = 64 << 10 };

/* A worker's named group is a number from 1 to GUESTS, or 0 for none. No job starts with the last.
 */
enum { GUESTS = 3 };
static const char *const group_names[] = {"", "trainer", "rollout", "notebook"};

/* Events that the seeds must reach between them, or some check would pass without being tried. */
/* clang-format off */
#define MILESTONES(X)                                                                             \
  X(job_formed) X(join_failed) X(place_freed) X(regrouped) X(regroup_short_of_workers)            \
  X(job_completed) X(wave_had_calls) X(barrier_released) X(gathered) X(broadcast)                 \
  X(round_failed_by_loss) X(round_failed_by_leave) X(round_failed_by_regroup) X(withdrawn)        \
  X(withdrawn_too_late) X(added) X(popped) X(waiter_woken) X(request_resent) X(response_dropped)  \
  X(message_dropped) X(bulk_request) X(bulk_response) X(bulk_resumed) X(late_hello_accepted)      \
  X(late_hello_rejected) X(impostor_rejected) X(stray_rejected) X(lost_worker_rejected)           \
  X(old_generation_rejected) X(lost_by_probe) X(lost_by_exit) X(lost_by_silence) X(lost_alive)    \
  X(coordinator_paused_past_timeout) X(job_paused_past_timeout) X(left) X(replacement_let_in)     \
  X(newcomer_let_in) X(takeover_in_join) X(takeover_in_round) X(takeover_in_regroup)              \
  X(takeover_in_pop) X(takeover_before_sum) X(aborted_before_others) X(aborted_after_others)      \
  X(abort_outlived_coordinator) X(pop_failed_in_sole_survivor) X(gone_by_probe)                   \
  X(gone_by_silence) X(outlived_refusing_port) X(outlived_silence) X(resumed_at_standby)          \
  X(standby_answered) X(silent_stream_cancelled) X(tls_checked) X(response_resent)               \
  X(outage_past_timeout) X(lost_frozen) X(lost_unreachable) X(job_resumed_one_by_one)             \
  X(suspended_job_freed) X(restart_let_in) X(published_after_takeover)                            \
  X(fetched) X(fetched_from_survivor) X(version_gone) X(version_released) X(fetcher_woken)        \
  X(holder_outlived_coordinator) X(group_round_failed_by_loss) X(group_round_outlived_loss)       \
  X(group_regrouped) X(groups_regrouped_at_once) X(guests_formed) X(replacement_in_at_once)       \
  X(newcomer_in_at_once) X(outsider_got_rank) X(shutdown_outlived_loss) X(outsider_shut_down)     \
  X(shutdown_awaited_launcher) X(guest_sent_away) X(takeover_in_group_round)                      \
  X(takeover_in_group_regroup) X(takeover_with_outsider)
/* clang-format on */

typedef struct milestones {
#define DECLARE(name) uint64_t name;
  MILESTONES(DECLARE)
#undef DECLARE
} milestones;

typedef struct simulation simulation;
typedef struct worker worker;

/* A process. Its events wait while it is suspended, and are dropped once it has ended. */
typedef struct process {
  rw_time suspended_until;
  rw_time suspended_for; /* in all */
  int suspensions;
  bool ended;
} process;

typedef void (*action)(simulation *sim, void *subject);

typedef struct event {
  rw_time at;
  uint64_t order;
  const process *in; /* NULL for the world outside any process */
  action act;
  void *subject;
} event;

typedef enum request_kind {
  ARRIVAL,
  REGROUP,
  LEAVE,
  ADD,
  PUSH,
  POP,
  TRY_POP,
  COLLECTIVE_ABORT,
  PUBLISH, /* this and those that follow are about the job's one snapshot */
  UNPUBLISH,
  AWAIT,
  FETCH,
  FINISH,
} request_kind;

/* The answer that the referee expects. It is fixed at the step in which the core must fix it. */
typedef struct expectation {
  bool decided;
  uint32_t codes;  /* a set of code_bit() */
  uint32_t blamed; /* a set of ranks: all that a timeout names, or any that a loss may name */
  bool flag;
  int64_t number;
  const upb_StringView *values;
  size_t value_count;
} expectation;

typedef struct request {
  struct request *earlier; /* of the same worker */
  worker *from;
  uint64_t id;
  request_kind kind;
  bool own_group;
  bool join;
  uint64_t generation;
  int32_t position; /* in the generation's program; the core never sees it */
  int32_t round;
  const char *name;
  rw_rank root;
  bool had_calls;
  int32_t amount; /* to add; a regroup's min_workers; or the version that an AWAIT has */
  upb_StringView value;
  bool answered;
  uint64_t taken_at;     /* the step in which the core got it; 0 before */
  uint64_t withdrawn_at; /* the step in which a withdrawal ended it, if one did */
  expectation expected;
} request;

/* An encoded FromWorker, and what it means. */
typedef struct packet {
  struct packet *earlier; /* request of its session */
  upb_StringView bytes;
  request *request; /* NULL for a Hello or a Beat */
  /* A request's place in its session; or the count of received messages that the others must give.
   */
  uint64_t number;
  bool withdraws;
  bool sent;
} packet;

/* One of a worker's two state machines, and its driver. */
typedef struct session {
  rw_protocol protocol;
  simulation *sim;
  worker *owner;
  bool bulk;
  struct stream *stream; /* NULL between streams */
  rw_time tick_at;
  packet *latest; /* request */

  /* The referee's own counts, which share no code with rw_session. */
  uint64_t requests;
  uint64_t requests_arrived;
  const struct reply *latest_reply;
  uint64_t replies_arrived;
  uint64_t replies_taken; /* by the worker's program */
} session;

typedef struct stream {
  rw_job_stream at_core;
  session *session;
  int number;
  rw_time up_at; /* when the last message in each direction arrives */
  rw_time down_at;
  uint16_t endpoint;    /* the coordinator that was dialled */
  uint64_t next_number; /* of the counted messages that the core sends on it */
  bool open_at_worker;  /* the worker has had a Welcome on it, and no refusal since */
  bool cancelled;       /* by the worker */
  bool misses_core;     /* it leads to a standby, or to nothing */
  bool broken;
  bool closed_at_core;
} stream;

/* A ToWorker on its way. */
typedef struct reply {
  struct reply *next; /* of the same step */
  stream *stream;
  const rankwire_v1_ToWorker *message;
  upb_StringView bytes;
  uint64_t number;             /* its place in its session, if it is counted */
  const struct reply *earlier; /* the counted one before it */
} reply;

typedef enum role { FOUNDER, REPLACEMENT, NEWCOMER, IMPOSTOR, STRAY } role;

/* A worker's two threads each have one request at a time. */
enum { MAIN_THREAD, SIDE_THREAD, THREADS };

/* What a worker knows of the whole job, or of its named group. */
typedef struct view {
  uint64_t generation;
  int32_t size;
  rw_rank rank;     /* RW_NO_RANK if it is no member */
  int32_t position; /* in the generation's program; -1 before READY */
  bool must_regroup;
} view;

struct worker {
  process process;
  role role;
  const char *name;
  int group;
  rw_rank launch_rank;
  uint64_t incarnation;
  uint64_t instance;
  bool join_running;
  bool firewalled; /* its port refuses the coordinator even while it lives */
  bool vanished;   /* it died with its host, so nothing answers for it */
  rw_time cut_off_until;
  bool cut_off_silently; /* its packets vanish; or else a router says that there is no route */
  session control;
  session bulk;

  view whole;
  view own;
  bool has_started; /* its join has succeeded */
  bool wants_to_leave;
  bool finished;
  request *waits[THREADS];
  request *latest;

  /* The referee's. */
  rw_worker_state state;
  rw_rank rank;  /* RW_NO_RANK outside the current table */
  bool replaced; /* a later process has its name */
  uint64_t lost_at;
  rw_time heard_running;
  rw_time heard_charged;
  bool port_answered;
  bool host_answered; /* a probe since the core last heard it, as far as the core can tell */
  bool port_refuses;  /* and has answered before: a proof of death once it is silent too */
  bool proven_dead;
  rw_time lost_by;            /* with a single fault; 0 if it must not be lost */
  const stream *held_by_core; /* its control stream there, if any */
  int64_t held_version;       /* the newest that it has whole; or 0 */
  int64_t fetched_version;    /* between a FETCH and its FINISH; or 0 */

  /* What the referee has seen the worker itself be told. Times are its process's. */
  bool joined;
  bool deferred_by_core; /* while it had no place in the job */
  bool rejected;         /* for good */
  bool coordinator_proven_dead;
  bool coordinator_host_answered; /* a probe since it last heard the coordinator */
  rw_time coordinator_heard_running;
  rw_time coordinator_heard_charged;
  rw_time port_answered_charged; /* when a probe first found the coordinator's port; or RW_NEVER */
  rw_time beat_running;
};

typedef struct member_table {
  struct member_table *earlier;
  int group;
  uint64_t generation;
  int32_t size;
  worker *members[MAX_WORKERS];
} member_table;

typedef struct queue_item {
  struct queue_item *next;
  upb_StringView value;
} queue_item;

struct simulation {
  uint64_t random;
  bool tracing;
  char failure[512];
  milestones *reached;
  upb_Arena *arena; /* holds everything that the run makes */
  rw_time now;
  uint64_t scheduled;
  size_t event_count;
  event events[MAX_EVENTS];

  rw_job_config config;
  rw_settings settings;   /* the workers' */
  rw_time outage_timeout; /* the job's */
  bool single_fault;
  bool grouped;
  uint64_t program;
  rw_time fault_gap;
  worker *workers[MAX_WORKERS];
  int worker_count;
  int stream_count;
  uint64_t last_id;

  process coordinator;
  rw_job *job;
  uint64_t step;
  bool quiet;                  /* this step, so far */
  worker *losses[MAX_WORKERS]; /* that the core has reported in this step, in order */
  int loss_count;
  reply *replies;
  reply **replies_end;
  size_t endpoints;           /* 2 if there is a standby */
  uint16_t leader;            /* the endpoint at which `job` runs */
  rw_time standby_down_until; /* after it has led, and died */
  bool coordinator_vanished;  /* it died with its host */
  bool dying;
  queue_item *log; /* of a durable job */
  queue_item *log_end;
  uint64_t taken_over_at; /* the step */

  /* The referee's. */
  member_table *table;                    /* generation 0, and empty, until the job has formed */
  member_table *group_tables[GUESTS + 1]; /* likewise, from 1 */
  uint32_t initial_groups;                /* the set that the job started with */
  uint32_t abandoned;                     /* the set of ranks that the launcher starts no more */
  bool join_failed;
  rw_time heard_running; /* when the core last heard any worker */
  rw_time heard_charged;
  rw_time paused_running; /* when the job or the coordinator last seemed suspended */
  int suspensions_seen;   /* the coordinator's, by then */
  bool place_claimed;     /* a new process has sent a Hello since the core heard anybody */
  rw_time given_up_by;    /* with a single fault; 0 if no worker may give its coordinator up */
  int64_t sum;
  queue_item *queue;
  const request *publication; /* the last PUBLISH; or NULL */
  int64_t version;
  int64_t unpublished;
};

#define FOR_EACH_WORKER(each, sim)                                \
  for (worker *const *each##_at = (sim)->workers, *(each) = NULL; \
       each##_at < (sim)->workers + (sim)->worker_count && ((each) = *each##_at); each##_at++)
#define SIM_NEW(sim, type) ((type *)sim_allocate(sim, sizeof(type)))
#define CHECK(sim, condition, ...) ((condition) ? (void)0 : sim_fail(sim, __VA_ARGS__))
#define TRACE(sim, ...) ((sim)->tracing ? sim_trace(sim, __VA_ARGS__) : (void)0)
/* The arguments of "%s#%d". */
#define WHO(w) (w)->name, (int)(w)->incarnation

/* schedule.c: time and chance */

uint64_t sim_mix(uint64_t value);
int64_t sim_below(simulation *sim, int64_t limit);
bool sim_chance(simulation *sim, int percent);
void sim_after(simulation *sim, rw_time delay, const process *in, action act, void *subject);
/* False if there is no event left. */
bool sim_advance(simulation *sim);
bool sim_is_calm(const simulation *sim);
void sim_suspend(simulation *sim, process *who, rw_time span);
/* For how long a process that is running has run; and the most of that which its clock may count,
 * since a suspension can look like a late tick. */
rw_time sim_running_time(const simulation *sim, const process *who);
rw_time sim_charged_time(const simulation *sim, const process *who);
void *sim_allocate(simulation *sim, size_t size);
/* Keeps the first failure, which ends the run after this event. */
__attribute__((format(printf, 2, 3))) void sim_fail(simulation *sim, const char *format, ...);
__attribute__((format(printf, 2, 3))) void sim_trace(const simulation *sim, const char *format,
                                                     ...);

/* network.c: streams */

stream *network_dial(simulation *sim, session *from, uint16_t endpoint);
rw_probe_result network_probe_coordinator(const simulation *sim, const worker *from,
                                          uint16_t endpoint);
void network_send_up(simulation *sim, stream *on, const packet *message);
void network_send_down(simulation *sim, reply *message);
/* The other end learns of these two after what was sent. */
void network_cancel(simulation *sim, stream *on);
void network_hang_up(simulation *sim, stream *on);
/* Loses what is in flight. Each end finds out in its own time. */
void network_break(simulation *sim, stream *on);
void network_cut_off(simulation *sim, worker *victim, rw_time span, bool silently);
/* How long a probe between this worker and the coordinator takes, if it starts now. */
rw_time network_probe_time(simulation *sim, const worker *of, bool suspect);

/* coordinator.c: the process that runs the core */

void coordinator_start(simulation *sim);
void coordinator_receive(simulation *sim, stream *on, const packet *message);
void coordinator_disconnected(simulation *sim, void *subject);
void coordinator_exited(simulation *sim, void *subject);
void coordinator_pause(simulation *sim, rw_time span);
/* Breaks every stream, and makes an empty job. */
void coordinator_replace_job(simulation *sim);

/* takeover.c: saving the job, and restoring it in another coordinator */

void takeover_commit(simulation *sim);
void takeover_happen(simulation *sim);

/* sessions.c: the driver of a worker's state machines */

void session_start(simulation *sim, session *of);
/* A Hello for the session as it stands, made without its state machine. */
packet *session_forge_hello(simulation *sim, const session *of);
void session_send(simulation *sim, request *wait, bool withdraw);
void session_receive(simulation *sim, const reply *arrived);
void session_closed(simulation *sim, const stream *on, rw_status code, const char *details);

/* worker.c: a worker's program */

/* NULL if the run has too many workers. */
worker *worker_create(simulation *sim, role kind, const char *name, rw_rank rank, int group);
void worker_start(simulation *sim, void *subject);
void worker_end(simulation *sim, worker *self, const char *how);
void worker_take_table(simulation *sim, worker *self, const rankwire_v1_Table *table);
void worker_take_response(simulation *sim, worker *self, const rankwire_v1_Response *response);
request *worker_find_request(const worker *self, uint64_t id);

/* faults.c: what goes wrong */

void faults_inject(simulation *sim, void *unused);

/* single_faults.c */

void faults_inject_one(simulation *sim, void *unused);

/* check_members.c: who is in the job, and in what state */

void members_heard(simulation *sim, const stream *on);
void members_expect_back(simulation *sim, worker *member);
/* Compares the core's state after a step with what the step allows. A `quiet` step was a tick or a
 * heartbeat in which the core reported no event and sent nothing but a Beat. */
void members_review(simulation *sim, bool quiet);
/* Whether the first Hello of `applicant` has a right to a Welcome. */
bool members_must_admit(const simulation *sim, const worker *applicant);

/* check_generations.c: how each generation of the job, and of each named group, comes about */

/* That of the whole job, or of the named group, for which the request is. */
const member_table *table_of(const simulation *sim, const request *wait);
rw_rank rank_in(const member_table *table, const worker *who);
/* Its rank in the whole job, or the one that it has inherited. */
rw_rank shown_rank(const simulation *sim, const worker *who);
bool is_guest(const simulation *sim, const worker *who);
bool is_regrouping(const member_table *table, const worker *who);
/* Takes in the generations that have formed in this step. */
void generations_review(simulation *sim);
void generations_check_none_is_due(simulation *sim);

/* check_sessions.c: that no message is lost or repeated, and when a worker gives up */

bool is_counted(const rankwire_v1_ToWorker *message);
void sessions_core_gets(simulation *sim, stream *on, const packet *sent,
                        const rankwire_v1_FromWorker *message);
void sessions_core_sends(simulation *sim, reply *sent);
void sessions_worker_gets(simulation *sim, const reply *arrived);
/* Checks a worker after each input to the state machine of one of its sessions. */
void sessions_review(simulation *sim, const session *of);
void sessions_review_end(simulation *sim, const session *of, const rw_error *reason);

/* check_replies.c: what the core sends */

void replies_review(simulation *sim, const reply *sent);

/* check_snapshots.c: the versions of the snapshot, and who holds them */

void snapshots_expect(simulation *sim, request *wait);
void snapshots_review_answer(simulation *sim, const request *wait, const rankwire_v1_Response *got);
void snapshots_review_release(simulation *sim, const worker *to,
                              const rankwire_v1_Release *release);
/* Compares the holders that the core knows with the referee's. */
void snapshots_review_holders(simulation *sim);

/* expected_replies.c: the answer that each request must get */

uint32_t code_bit(int32_t code);
bool is_open(const request *wait, request_kind kind);
void expect_code(simulation *sim, request *wait, rw_status code);
void expect_for_request(simulation *sim, request *wait);
void expect_for_withdrawal(simulation *sim, request *wait);
void expect_failures_of(simulation *sim, worker *gone);
/* The core has failed a pop or an AWAIT that nobody withdrew, which it may do only in a sole
 * survivor. */
void expect_failed_pop(simulation *sim, request *pop);
void expect_failed_join(simulation *sim);
/* Decides the rounds that a change of the members, or a regroup, has made full or hopeless. */
void expect_for_rounds(simulation *sim);
