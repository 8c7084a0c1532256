/* Builds the messages of each kind of flood. */
#include "bench/tenants/floods.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"

enum { LARGE_VALUE = 1 << 20, GATHERED_VALUE = 16 << 10, MANY_KEYS = 60000 };
enum { WAITS_PER_STREAM = 500, COPIES = 60, OFFLINE_WORKERS = 300 };
enum { HELLO_STEP, REGROUP_STEP, FIRST_STEP };

static char zeros[LARGE_VALUE];

static upb_StringView numbered(const char *start, uint64_t number, upb_Arena *arena) {
  enum { ROOM = 40 };
  char *text = upb_Arena_Malloc(arena, ROOM);
  return (upb_StringView){text, (size_t)snprintf(text, ROOM, "%s%" PRIu64, start, number)};
}

static upb_StringView new_name(const sender *from, upb_Arena *arena) {
  return numbered("new", (from->step << 8U) + (uint64_t)from->rank, arena);
}

static void on_key(rankwire_v1_Request *request, int32_t operation, upb_StringView key,
                   upb_Arena *arena) {
  rankwire_v1_StoreRequest *store = rankwire_v1_Request_mutable_store(request, arena);
  rankwire_v1_StoreRequest_set_operation(store, operation);
  rankwire_v1_StoreRequest_add_keys(store, key, arena);
}

static bool add(const sender *from, rankwire_v1_Request *request, upb_Arena *arena) {
  on_key(request, rankwire_v1_StoreRequest_ADD, numbered("sum", from->job, arena), arena);
  return false;
}

static bool set_anew(const sender *from, rankwire_v1_Request *request, upb_Arena *arena) {
  on_key(request, rankwire_v1_StoreRequest_SET, new_name(from, arena), arena);
  return true;
}

static bool check_or_wait(const sender *from, rankwire_v1_Request *request, upb_Arena *arena) {
  on_key(request,
         from->step % 2 == 0 ? rankwire_v1_StoreRequest_CHECK : rankwire_v1_StoreRequest_WAIT,
         new_name(from, arena), arena);
  return true;
}

static bool wait_or_gather(const sender *from, rankwire_v1_Request *request, upb_Arena *arena) {
  if (from->step % 2 == 0) {
    on_key(request, rankwire_v1_StoreRequest_WAIT, new_name(from, arena), arena);
    return false;
  }
  rankwire_v1_Arrival *arrival = rankwire_v1_Request_mutable_arrival(request, arena);
  rankwire_v1_Arrival_set_round(arrival, rankwire_v1_Arrival_ALL_GATHER);
  rankwire_v1_Arrival_set_generation(arrival, 1);
  rankwire_v1_Arrival_set_name(arrival, new_name(from, arena));
  rankwire_v1_Arrival_set_value(arrival, (upb_StringView){zeros, GATHERED_VALUE});
  return false;
}

static bool get_large(const sender *from, rankwire_v1_Request *request, upb_Arena *arena) {
  bool sets = from->step == FIRST_STEP && from->rank == 0;
  on_key(request, sets ? rankwire_v1_StoreRequest_SET : rankwire_v1_StoreRequest_GET,
         upb_StringView_FromString("large"), arena);
  return sets;
}

static bool wait_then_check(const sender *from, rankwire_v1_Request *request, upb_Arena *arena) {
  bool checks = from->step >= FIRST_STEP + WAITS_PER_STREAM;
  on_key(request, checks ? rankwire_v1_StoreRequest_CHECK : rankwire_v1_StoreRequest_GET,
         upb_StringView_FromString("k"), arena);
  return checks;
}

static void repeat_key(rankwire_v1_StoreRequest *store, const char *key, int times,
                       upb_Arena *arena) {
  for (int i = 0; i < times; i++) {
    rankwire_v1_StoreRequest_add_keys(store, upb_StringView_FromString(key), arena);
  }
}

static bool get_copies(const sender *from, rankwire_v1_Request *request, upb_Arena *arena) {
  bool sets = get_large(from, request, arena);
  repeat_key(rankwire_v1_Request_mutable_store(request, arena), "large", sets ? 0 : COPIES - 1,
             arena);
  return sets;
}

static void one_key_often(rankwire_v1_StoreRequest *store, upb_Arena *arena) {
  repeat_key(store, "k", MANY_KEYS, arena);
}

static void large_value(rankwire_v1_StoreRequest *store, upb_Arena *arena) {
  rankwire_v1_StoreRequest_add_values(store, (upb_StringView){zeros, LARGE_VALUE}, arena);
}

static void many_keys(rankwire_v1_StoreRequest *store, upb_Arena *arena) {
  for (uint64_t i = 0; i < MANY_KEYS; i++) {
    rankwire_v1_StoreRequest_add_keys(store, numbered("", i, arena), arena);
  }
}

const flood *flood_named(const char *name) {
  static const flood floods[] = {
      {"small", .streams = 8, .world_size = 8, .request = add},
      {"sets", .streams = 8, .world_size = 8, .request = set_anew, .ballast = large_value},
      {"keys", .streams = 8, .world_size = 8, .request = check_or_wait, .ballast = many_keys},
      {"waits", .streams = 8, .world_size = 8, .request = wait_or_gather},
      {"gets", .streams = 8, .world_size = 8, .request = get_large, .ballast = large_value},
      {"repeats", .streams = 8, .world_size = 8, .most_jobs = 1, .request = wait_then_check,
       .ballast = one_key_often},
      {"copies", .streams = 8, .world_size = 8, .request = get_copies, .ballast = large_value},
      {"offline", .streams = 1, .world_size = OFFLINE_WORKERS + 1, .most_jobs = OFFLINE_WORKERS + 1,
       .goes_offline = true},
      {"hellos", .streams = 1, .world_size = 64},
      {"status", .streams = 1, .world_size = 4000, .asks_status = true},
  };
  for (size_t i = 0; i < RW_COUNT(floods); i++) {
    if (strcmp(floods[i].name, name) == 0) {
      return &floods[i];
    }
  }
  return NULL;
}

static upb_StringView encode(const rankwire_v1_FromWorker *whole, upb_Arena *arena) {
  upb_StringView bytes;
  bytes.data = rankwire_v1_FromWorker_serialize(whole, arena, &bytes.size);
  return bytes;
}

upb_StringView flood_ballast(const flood *kind, upb_Arena *arena) {
  rankwire_v1_FromWorker *whole = rankwire_v1_FromWorker_new(arena);
  if (kind->ballast != NULL) {
    rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(whole, arena);
    kind->ballast(rankwire_v1_Request_mutable_store(request, arena), arena);
  }
  return encode(whole, arena);
}

static void greet(const flood *kind, const sender *from, rankwire_v1_Hello *hello,
                  upb_Arena *arena) {
  sender offline = {
      .job = from->job / OFFLINE_WORKERS, .rank = (int32_t)from->job, .port = from->port};
  double timeout = 60;
  if (kind->goes_offline) {
    from = &offline;
    timeout = offline.job == 0 ? 1e6 : 0.1;
  }
  rankwire_v1_Hello_set_job(hello, numbered("flood", from->job, arena));
  rankwire_v1_Hello_set_world_size(hello, kind->world_size);
  rankwire_v1_Hello_set_heartbeat_timeout(hello, timeout);
  rankwire_v1_Worker *worker = rankwire_v1_Hello_mutable_worker(hello, arena);
  rankwire_v1_Worker_set_name(worker, numbered("worker", (uint64_t)from->rank, arena));
  rankwire_v1_Worker_set_rank(worker, from->rank);
  rankwire_v1_Worker_set_ip(worker, upb_StringView_FromString("127.0.0.1"));
  rankwire_v1_Worker_set_port(worker, from->port);
  rankwire_v1_Worker_set_incarnation(worker, (uint64_t)from->rank + 1);
}

message flood_message(const flood *kind, const sender *from, upb_Arena *arena) {
  rankwire_v1_FromWorker *whole = rankwire_v1_FromWorker_new(arena);
  bool with_ballast = false;
  if (from->step == HELLO_STEP) {
    greet(kind, from, rankwire_v1_FromWorker_mutable_hello(whole, arena), arena);
  } else if (kind->request != NULL) {
    rankwire_v1_Request *request = rankwire_v1_FromWorker_mutable_request(whole, arena);
    rankwire_v1_Request_set_id(request, from->step);
    if (from->step == REGROUP_STEP) {
      rankwire_v1_Request_mutable_regroup(request, arena);
    } else {
      with_ballast = kind->request(from, request, arena);
    }
  }
  return (message){encode(whole, arena), with_ballast};
}

upb_StringView flood_status_request(upb_Arena *arena) {
  rankwire_v1_StatusRequest *request = rankwire_v1_StatusRequest_new(arena);
  rankwire_v1_StatusRequest_set_job(request, numbered("flood", 0, arena));
  upb_StringView bytes;
  bytes.data = rankwire_v1_StatusRequest_serialize(request, arena, &bytes.size);
  return bytes;
}
