/* Answers a Hello: lets a new worker join, resumes a known one's session, or refuses it. */
#include <string.h>

#include "common/base/text.h"
#include "common/membership/features.h"
#include "coordinator/core/job_internal.h"

static void welcome(rw_job *job, rw_member *member, rw_member_session *session,
                    rw_job_stream *stream) {
  rw_member_attach(job, member, session, stream);
  rw_draft draft = rw_draft_begin();
  rankwire_v1_Welcome *message = rankwire_v1_ToWorker_mutable_welcome(draft.message, draft.arena);
  rankwire_v1_Welcome_set_instance(message, job->config.instance);
  rankwire_v1_Welcome_set_received(message, rw_session_report(&session->base));
  rankwire_v1_Welcome_set_in_rank_zero(message, job->config.in_rank_zero);
  rankwire_v1_Welcome_set_max_value(message, job->config.max_value);
  rankwire_v1_Welcome_set_group(message, job->config.group);
  rankwire_v1_Welcome_set_version(message, rw_view(RW_VERSION));
  rankwire_v1_Welcome_set_features(message, RW_FEATURES);
  rw_job_describe_pace(job, rankwire_v1_Welcome_mutable_pace(message, draft.arena));
  rw_draft_send_once(job, stream, draft, job->output.send);
  STAILQ_EACH (kept, &session->base.kept, next) {
    rw_job_send(job, stream, kept->message);
  }
}

/* A worker must be able to work with those that are present. Those that are gone do not matter. */
static rw_status check_release(const rw_job *job, const rankwire_v1_Hello *hello, const char *name,
                               rw_error *error) {
  uint64_t differences = rankwire_v1_Hello_features(hello) ^ job->features;
  if (job->present == 0 || (differences & RW_FEATURES_JOB_WIDE) == 0) {
    return RW_OK;
  }
  return rw_fail(error, RW_INVALID_ARGUMENT,
                 "worker \"%s\" runs Rankwire %s, and the job runs %s: these cannot work together, "
                 "so install the same release for all of the job's workers",
                 name, rw_version_read(rankwire_v1_Hello_version(hello)).text, job->version.text);
}

static void adopt_release(rw_job *job, const rankwire_v1_Hello *hello) {
  job->version = rw_version_read(rankwire_v1_Hello_version(hello));
  job->features = rankwire_v1_Hello_features(hello);
}

static rw_status resume(rw_job *job, rw_member *member, rw_job_stream *stream,
                        const rankwire_v1_Hello *hello, rw_error *error) {
  rw_member_session *session = rankwire_v1_Hello_bulk(hello) ? &member->bulk : &member->main;
  if (member->row.info.state == RW_LOST) {
    return rw_fail(error, RW_ABORTED,
                   "the job has declared this worker (\"%s\") lost, because %s: restart it",
                   member->row.info.name, member->row.cause);
  }
  /* It may have had no stream when the job sent its guests away. */
  if (rw_job_has_ended(job) && rw_member_is_guest(member) && !member->has_shut_down) {
    return rw_fail(error, RW_ABORTED, "the job has ended");
  }
  /* A snapshot by a leader of the first release forgets the job's release. A later worker has a
   * group only from a coordinator that checked it, so its own release is the job's. */
  if (job->features == 0 && rankwire_v1_Hello_group(hello) != 0) {
    adopt_release(job, hello);
  }
  if (session == &member->main) {
    /* A coordinator of the first release may have admitted it unchecked, before a takeover. */
    RW_TRY(check_release(job, hello, member->row.info.name, error));
  }
  if (!rw_session_confirm(&session->base, rankwire_v1_Hello_received(hello))) {
    /* A Hello that was overtaken by a later one. */
    return rw_fail(error, RW_UNAVAILABLE, "the control stream is out of date");
  }
  rw_member_trace(
      job, member,
      session == &member->main ? "has resumed its session" : "has opened its bulk stream");
  welcome(job, member, session, stream);
  return RW_OK;
}

static rw_status check_run(const rw_job *job, const rankwire_v1_Hello *hello, const char *name,
                           rw_error *error) {
  uint64_t instance = rankwire_v1_Hello_instance(hello);
  if (job->config.workers == NULL && instance != 0) {
    return rw_fail(error, RW_ABORTED, "worker \"%s\" is left over from an earlier run of the job",
                   name);
  }
  if (rankwire_v1_Hello_bulk(hello)) {
    return rw_fail(error, RW_UNAVAILABLE, "worker \"%s\" has not joined yet", name);
  }
  if (rw_job_has_ended(job) && rankwire_v1_Hello_join_running(hello)) {
    return rw_fail(error, RW_ABORTED, "the job has ended");
  }
  if (rw_job_has_ended(job) || (job->failure != NULL && job->config.reusable)) {
    return rw_fail(error, RW_UNAVAILABLE, "the last run of the job is still ending");
  }
  return job->failure == NULL ? RW_OK : rw_fail_with(error, job->failure);
}

/* Whether a new process with this member's name would be its replacement. */
static bool is_vacant(const rw_member *namesake) {
  return namesake != NULL && (namesake->row.info.state == RW_LOST || !namesake->had_rank);
}

/* Whether the job runs in the allocation of a worker that was started by hand; see Hello. One with
 * a MASTER_ADDR of its own belongs to no other job that was started by hand there. */
static bool shares_allocation(const rw_job *job, upb_StringView launch) {
  const char *master = memchr(launch.data, '_', launch.size);
  size_t size = master == NULL ? launch.size : (size_t)(master - launch.data);
  return strnlen(job->config.launch, size) == size &&
         memcmp(job->config.launch, launch.data, size) == 0 &&
         (master == NULL || job->config.launch[size] == '.');
}

/* The worker that a Hello describes, with the name that it would get in a running job. */
static rw_status read_worker(const rw_job *job, const rankwire_v1_Hello *hello, rw_worker_row *row,
                             rw_error *error) {
  const rankwire_v1_Worker *worker = rankwire_v1_Hello_worker(hello);
  if (worker == NULL || rankwire_v1_Worker_incarnation(worker) == 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the Hello names no incarnation of a worker");
  }
  RW_TRY(rw_worker_from_wire(worker, row, error));
  if (rankwire_v1_Hello_unnamed(hello) && row->group[0] != '\0' && job->whole.generation > 0 &&
      rw_member_find(job, row->incarnation) == NULL) {
    rw_job_name_late_joiner(job, row, rankwire_v1_Hello_join_running(hello));
  }
  return RW_OK;
}

bool rw_job_is_requested_by(const rw_job *job, const rankwire_v1_Hello *hello) {
  rw_worker_row row = {0};
  const char *name = read_worker(job, hello, &row, NULL) == RW_OK ? row.info.name : "";
  /* Where many jobs share an address, one that is started by hand in an allocation replaces no
   * worker of another allocation. */
  upb_StringView launch = rankwire_v1_Hello_launch(hello);
  bool by_hand = launch.size == 0 || (rankwire_v1_Hello_by_hand(hello) &&
                                      (!job->config.reusable || shares_allocation(job, launch)));
  int32_t world_size = rankwire_v1_Hello_world_size(hello);
  bool fits = world_size == job->config.world_size || world_size == job->whole.size;
  return rankwire_v1_Hello_join_running(hello) ||
         (by_hand && fits && job->whole.generation > 0 && is_vacant(rw_member_named(job, name)));
}

static rw_status check_launch(const rw_job *job, const rankwire_v1_Hello *hello, const char *name,
                              rw_error *error) {
  upb_StringView launch = rankwire_v1_Hello_launch(hello);
  if (job->config.launch[0] == '\0' || rw_view_equals(launch, job->config.launch)) {
    return RW_OK;
  }
  if (launch.size == 0) {
    bool replaces = job->whole.generation > 0 && is_vacant(rw_member_named(job, name));
    return !replaces || rw_job_is_requested_by(job, hello)
               ? RW_OK
               : rw_fail(error, RW_INVALID_ARGUMENT,
                         "worker \"%s\" has a world size of %d, and the job has %d: to replace its "
                         "namesake there, set join_running",
                         name, rankwire_v1_Hello_world_size(hello), job->whole.size);
  }
  if (!rw_job_is_requested_by(job, hello)) {
    return rw_fail(
        error, RW_ALREADY_EXISTS,
        "worker \"%s\" is of the launch %.*s, and the job at this address is of %s: give "
        "each job its own port; or, if they are one job, give all one RANKWIRE_LAUNCH",
        name, RW_VIEW(launch), job->config.launch);
  }
  return job->whole.generation > 0
             ? RW_OK
             : rw_fail(error, RW_UNAVAILABLE, "the job's first workers are still joining");
}

static rw_status check_monitoring(const rw_job *job, const rankwire_v1_Hello *hello,
                                  const char *name, rw_error *error) {
  double heartbeat = rankwire_v1_Hello_heartbeat_timeout(hello);
  rw_time stall = rw_span(rankwire_v1_Hello_stall_timeout(hello));
  upb_StringView counter = rankwire_v1_Hello_progress_name(hello);
  if (!(heartbeat >= 0.01 && heartbeat <= 1e6)) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "worker \"%s\" has a heartbeat timeout of %g s",
                   name, heartbeat);
  }
  double outage = rankwire_v1_Hello_outage_timeout(hello);
  double joining = rankwire_v1_Hello_join_timeout(hello);
  if (!(outage >= 0 && outage <= 1e6 && joining >= 0)) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "worker \"%s\" has an outage timeout of %g s, and a join timeout of %g s", name,
                   outage, joining);
  }
  if (stall != 0 && job->stall_timeout != 0 && stall != job->stall_timeout) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "worker \"%s\" has a stall_timeout of %g s, and the job has %g s: give all the "
                   "same",
                   name, rw_seconds(stall), rw_seconds(job->stall_timeout));
  }
  if (counter.size == 0) {
    return RW_OK;
  }
  RW_TRY(rw_name_check("counter", counter.data, counter.size, error));
  if (job->progress_name[0] != '\0' && !rw_view_equals(counter, job->progress_name)) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "worker \"%s\" has the progress_name \"%.*s\", and the job has \"%s\": give all "
                   "the same",
                   name, RW_VIEW(counter), job->progress_name);
  }
  return RW_OK;
}

static rw_status fail_name_taken(const rw_worker_info *info, rw_rank holder, rw_error *error) {
  return rw_fail(error, RW_ALREADY_EXISTS,
                 "rank %d claims the name \"%s\", which rank %d has already: give each worker its "
                 "own name",
                 info->rank, info->name, holder);
}

static rw_status check_name_free(const rw_job *job, const rw_worker_info *info, rw_error *error) {
  /* Another worker may reach the coordinator before its host does, whose refusal would end it. */
  if (job->whole.generation == 0 && info->rank != 0 &&
      strcmp(info->name, job->config.host_name) == 0) {
    return fail_name_taken(info, 0, error);
  }
  const rw_member *namesake = rw_member_named(job, info->name);
  if (namesake == NULL || namesake->row.incarnation == 0 ||
      rw_worker_is_gone(namesake->row.info.state)) {
    return RW_OK;
  }
  if (rw_member_is_unreachable(namesake)) {
    return rw_fail(error, RW_UNAVAILABLE, "the last process of \"%s\" may still come back",
                   info->name);
  }
  if (info->rank == RW_NO_RANK || namesake->row.info.rank == RW_NO_RANK) {
    return rw_fail(error, RW_ALREADY_EXISTS,
                   "a worker of the running job is named \"%s\": give each worker its own name",
                   info->name);
  }
  return fail_name_taken(info, namesake->row.info.rank, error);
}

/* For one of the workers that the job starts with. */
static rw_status check_initial_worker(const rw_job *job, const rankwire_v1_Hello *hello,
                                      const rw_worker_info *info, rw_error *error) {
  int32_t world_size = rankwire_v1_Hello_world_size(hello);
  if (world_size != job->config.world_size) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "worker \"%s\" has a world size of %d, and the job has %d: give all the same",
                   info->name, world_size, job->config.world_size);
  }
  if (job->config.workers != NULL && rankwire_v1_Hello_instance(hello) != job->config.instance) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "worker \"%s\" has another worker table than rank 0: give all the same",
                   info->name);
  }
  if (info->rank < 0 || info->rank >= world_size) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "worker \"%s\" has rank %d in a world of %d",
                   info->name, info->rank, world_size);
  }
  const rw_member *holder =
      job->whole.generation == 0 ? job->whole.members[info->rank] : job->slots[info->rank];
  if (holder != NULL && holder->row.info.state == RW_COMPLETED) {
    return rw_fail(error, RW_UNAVAILABLE,
                   "\"%s\" has left a job that still runs; to return to it, set join_running",
                   holder->row.info.name);
  }
  if (holder != NULL && rw_member_is_unreachable(holder)) {
    return rw_fail(error, RW_UNAVAILABLE, "the last process of rank %d may still come back",
                   info->rank);
  }
  if (holder != NULL && (holder->row.incarnation != 0 || holder->row.info.state != RW_UNINITED)) {
    rw_address address = rw_worker_address(&holder->row.info);
    return rw_fail(error, RW_ALREADY_EXISTS,
                   "worker \"%s\" claims rank %d, which \"%s\" at %s has already: give each worker "
                   "its own rank, and each job its own port",
                   info->name, info->rank, holder->row.info.name, rw_address_format(&address).text);
  }
  return RW_OK;
}

/* Sets `*late` for a worker that is to wait for the next generation. */
static rw_status check_place(const rw_job *job, const rankwire_v1_Hello *hello,
                             const rw_worker_info *info, bool *late, rw_error *error) {
  const rw_member *namesake = rw_member_named(job, info->name);
  bool asks = rankwire_v1_Hello_join_running(hello);
  *late = job->whole.generation > 0 && job->config.workers == NULL && (asks || is_vacant(namesake));
  if (*late && namesake == NULL && job->slot_count >= RW_MAX_WORLD) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "a job takes %d names at most", RW_MAX_WORLD);
  }
  if (*late) {
    RW_TRY(rw_usage_check(job->config.usage, RW_QUOTA_WORKERS, namesake == NULL, error));
  }
  if (!*late && check_initial_worker(job, hello, info, error) != RW_OK) {
    return asks && job->whole.generation == 0
               ? rw_fail(error, RW_UNAVAILABLE, "the job's first workers are still joining")
               : error->code;
  }
  return check_name_free(job, info, error);
}

static rw_status check_group(const rw_job *job, const rw_worker_row *row, bool late,
                             rw_error *error) {
  const rw_member *namesake = late ? rw_member_named(job, row->info.name) : NULL;
  if (namesake != NULL && strcmp(namesake->row.group, row->group) != 0) {
    return rw_fail(
        error, RW_INVALID_ARGUMENT,
        "worker \"%s\" has the group \"%s\", and the last of that name had \"%s\": give it "
        "the same group, or another name",
        row->info.name, row->group, namesake->row.group);
  }
  if (row->group[0] != '\0' && job->config.workers != NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "a job that starts from a table has no named groups");
  }
  return rw_group_check_room(job, row->group, late ? RW_MEMBER_FOOTPRINT : 0, error);
}

/* A guest takes the job's timeouts as they are. */
static bool is_of_guests(const rw_job *job, const rw_worker_row *row) {
  const rw_group *group = rw_group_find(job, rw_view(row->group));
  return group == NULL || (rw_group_is_named(group) && !group->initial);
}

static void adopt_monitoring(rw_job *job, const rankwire_v1_Hello *hello) {
  rw_time stall = rw_span(rankwire_v1_Hello_stall_timeout(hello));
  upb_StringView counter = rankwire_v1_Hello_progress_name(hello);
  job->heartbeat_timeout =
      RW_MAX(job->heartbeat_timeout, rw_span(rankwire_v1_Hello_heartbeat_timeout(hello)));
  job->detector.period = rw_heartbeat_tick(job->heartbeat_timeout);
  job->outage_timeout =
      RW_MAX(job->outage_timeout, rw_span(rankwire_v1_Hello_outage_timeout(hello)));
  job->join_timeout = RW_MAX(job->join_timeout, rw_span(rankwire_v1_Hello_join_timeout(hello)));
  job->stall_timeout = stall != 0 ? stall : job->stall_timeout;
  if (counter.size > 0) {
    rw_view_to_string(job->progress_name, sizeof job->progress_name, counter);
  }
}

/* See `launched` in rw_member. `row` is as the Hello of a worker that joins late gives it. */
static rw_member *find_launched(const rw_job *job, const rw_worker_row *row) {
  const rw_member *namesake = rw_member_named(job, row->info.name);
  if (namesake == NULL || namesake->group == NULL) {
    return NULL;
  }
  rw_member *launched = rw_job_launched_member(job, namesake->slot);
  bool by_launcher =
      launched == namesake && !namesake->abandoned && row->info.rank == namesake->slot;
  return by_launcher ? NULL : launched;
}

static void join(rw_job *job, rw_job_stream *stream, const rw_worker_row *row, bool unnamed,
                 rw_member *launched) {
  bool late = row->info.rank == RW_NO_RANK;
  bool from_table = job->config.workers != NULL;
  rw_member *member = from_table ? job->slots[row->info.rank] : rw_member_add(job, row);
  member->row.incarnation = row->incarnation;
  rw_map_put(&job->by_incarnation, RW_ID_KEY(row->incarnation), member);
  job->present++;
  member->late = late;
  member->launched = launched;
  member->unnamed = unnamed && !late && member->group != NULL;
  rw_usage_add(job->config.usage, RW_QUOTA_STORE_BYTES, late ? RW_MEMBER_FOOTPRINT : 0);
  member->origin = stream->origin;
  member->certificate = stream->certificate;
  job->heartbeat_timeout =
      RW_MAX(job->heartbeat_timeout, RW_SPACINGS * rw_heartbeat_spacing(job->slot_count));
  rw_member_report(job, member, RW_WORKER_JOINED);
  welcome(job, member, &member->main, stream);
  if (from_table) {
    rw_table_updates_catch_up(job, member);
  }
  bool outsider = late && member->group != NULL;
  member->had_rank |= outsider;
  job->outsiders += outsider && !rw_member_is_guest(member);
  rw_member_set_state(job, member, late && !outsider ? RW_UNINITED : RW_RUNNING, "");
  if (outsider) {
    rw_table_updates_introduce(job, member);
  }
}

rw_status rw_job_admit(rw_job *job, rw_job_stream *stream, const rankwire_v1_Hello *hello,
                       rw_error *error) {
  rw_worker_row row = {0};
  RW_TRY(read_worker(job, hello, &row, error));
  rw_member *known = rw_member_find(job, row.incarnation);
  if (known != NULL) {
    return resume(job, known, stream, hello, error);
  }
  bool late = false;
  RW_TRY(check_run(job, hello, row.info.name, error));
  RW_TRY(check_launch(job, hello, row.info.name, error));
  job->place_claimed = true;
  RW_TRY(check_place(job, hello, &row.info, &late, error));
  RW_TRY(check_group(job, &row, late, error));
  RW_TRY(check_monitoring(job, hello, row.info.name, error));
  RW_TRY(check_release(job, hello, row.info.name, error));
  if (!late || !is_of_guests(job, &row)) {
    adopt_monitoring(job, hello);
  }
  if (job->present == 0) {
    adopt_release(job, hello);
  }
  rw_member *launched = late ? find_launched(job, &row) : NULL;
  row.info.rank = late ? RW_NO_RANK : row.info.rank;
  join(job, stream, &row, rankwire_v1_Hello_unnamed(hello), launched);
  return RW_OK;
}
