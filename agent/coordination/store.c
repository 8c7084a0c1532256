/* The operations of the job's key-value store, each as one request to the coordinator. */
#include "agent/coordination/store.h"

#include <string.h>

#include "agent/agent.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/membership/proto_conversions.h"
#include "common/runtime/grpc_lifetime.h"

typedef rw_store_operation operation;

#define CODE(kind) rankwire_v1_StoreRequest_##kind
static const char *const names[] = {[CODE(SET)] = "set",
                                    [CODE(GET)] = "get",
                                    [CODE(WAIT)] = "wait",
                                    [CODE(CHECK)] = "check",
                                    [CODE(ADD)] = "add",
                                    [CODE(APPEND)] = "append",
                                    [CODE(COMPARE_SET)] = "compare_set",
                                    [CODE(DELETE)] = "delete",
                                    [CODE(QUEUE_PUSH)] = "queue_push",
                                    [CODE(QUEUE_POP)] = "queue_pop",
                                    [CODE(QUEUE_TRY_POP)] = "queue_try_pop",
                                    [CODE(QUEUE_SIZE)] = "queue_size",
                                    [CODE(KEY_COUNT)] = "key_count",
                                    [CODE(LIST_KEYS)] = "list_keys",
                                    [CODE(DELETE_PREFIX)] = "delete_prefix"};

#define ONE_KEY(key) .keys = &(key), .key_count = 1
#define ONE_VALUE(value) .values = &(value), .value_count = 1

/* What protobuf adds to a key and its value, at most. */
enum { FIELD_OVERHEAD = 12 };

/* A store has no state of its own in a worker, so it is the agent under another type. */
rw_store *rw_agent_store(rw_agent *agent) { return (rw_store *)agent; }

static rw_status check_sizes(rw_agent *agent, const operation *op, rw_error *error) {
  size_t key_bytes = 0;
  for (size_t i = 0; i < op->key_count; i++) {
    size_t size = op->keys[i] == NULL ? SIZE_MAX : strlen(op->keys[i]);
    if (size > RW_MAX_KEY) {
      return rw_fail(error, RW_INVALID_ARGUMENT, "a key is a string of at most %d bytes",
                     RW_MAX_KEY);
    }
    key_bytes += size + FIELD_OVERHEAD;
  }
  if (key_bytes > RW_MAX_KEY_BYTES) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "%zu keys take more than 16 MiB: use fewer at once", op->key_count);
  }
  uint64_t total = 0;
  for (size_t i = 0; i < op->value_count; i++) {
    bool summed = op->code == rankwire_v1_StoreRequest_SET;
    total = op->values[i].size + (summed ? total : 0);
    RW_TRY(
        rw_control_check_value(rw_agent_control(agent), RW_MAX(total, op->values[i].size), error));
  }
  return RW_OK;
}

static rw_status take_answer(const rw_request *request, const operation *op, rw_error *error) {
  if (op->flag != NULL) {
    *op->flag = rankwire_v1_Response_flag(request->response);
  }
  if (op->number != NULL) {
    *op->number = rankwire_v1_Response_number(request->response);
  }
  size_t count = 0;
  rankwire_v1_Response_values(request->response, &count);
  if (op->result != NULL && count == 0 && op->key_count > 0) {
    *op->result = NULL;
    return RW_OK;
  }
  return rw_values_from_wire(request->response, op->result, error);
}

static rw_status ask(rw_agent *agent, const operation *op, rw_time span, rw_error *error) {
  RW_TRY(check_sizes(agent, op, error));
  rw_request request;
  rw_request_init(&request);
  upb_Arena *arena = request.arena;
  rankwire_v1_StoreRequest *store = rankwire_v1_Request_mutable_store(request.request, arena);
  rankwire_v1_StoreRequest_set_operation(store, (int32_t)op->code);
  rankwire_v1_StoreRequest_set_amount(store, op->amount);
  rankwire_v1_StoreRequest_set_generation(store, op->generation);
  rankwire_v1_StoreRequest_set_own_group(store, op->generation != 0 && rw_agent_is_group(agent));
  rankwire_v1_StoreRequest_set_main_thread(store, rw_agent_in_main_thread(agent));
  rankwire_v1_StoreRequest_set_no_timeout(store, span == RW_NEVER);
  rankwire_v1_StoreRequest_set_timeout(store, span == RW_NEVER ? 0 : rw_seconds(span));
  for (size_t i = 0; i < op->key_count; i++) {
    rankwire_v1_StoreRequest_add_keys(store, rw_view(op->keys[i]), arena);
  }
  for (size_t i = 0; i < op->value_count; i++) {
    upb_StringView value = {op->values[i].data, op->values[i].size};
    rankwire_v1_StoreRequest_add_values(store, value, arena);
  }
  rw_request_send(&request, rw_agent_control(agent));
  rw_status status = rw_request_finish(&request, rw_after(span), error);
  status = status == RW_OK ? take_answer(&request, op, error) : status;
  rw_request_free(&request);
  return status;
}

rw_status rw_store_run(rw_store *store, operation op, rw_error *error) {
  rw_agent *agent = (rw_agent *)store;
  rw_time span = rw_agent_runtime(agent)->settings.call_timeout;
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(rw_timeout_resolve(op.timeout, &span, error));
  rw_time deadline = rw_after(span);
  rw_status status = ask(agent, &op, span, error);
  bool one = op.key_count == 1 && op.keys[0] != NULL;
  /* The coordinator ends a wait early if nobody is left to set the key. */
  return rw_agent_explain(status, error, rw_now() >= deadline ? span : RW_NEVER,
                          one ? "in the store's %s of \"%.255s\"" : "in the store's %s",
                          names[op.code], one ? op.keys[0] : "");
}

bool rw_store_find_operation(const char *name, rankwire_v1_StoreRequest_Operation *code) {
  for (*code = CODE(SET); *code < RW_COUNT(names); ++*code) {
    if (strcmp(names[*code], name) == 0) {
      return true;
    }
  }
  return false;
}

rw_status rw_store_set(rw_store *store, const char *key, rw_bytes value, rw_error *error) {
  return rw_store_multi_set(store, &key, &value, 1, error);
}

rw_status rw_store_multi_set(rw_store *store, const char *const *keys, const rw_bytes *values,
                             size_t count, rw_error *error) {
  return rw_store_run(store, (operation){CODE(SET), keys, count, values, .value_count = count},
                      error);
}

rw_status rw_store_get(rw_store *store, const char *key, double timeout, rw_buffer **value,
                       rw_error *error) {
  return rw_store_multi_get(store, &key, 1, timeout, value, error);
}

rw_status rw_store_multi_get(rw_store *store, const char *const *keys, size_t count, double timeout,
                             rw_buffer **values, rw_error *error) {
  return rw_store_run(
      store, (operation){CODE(GET), keys, count, .timeout = timeout, .result = values}, error);
}

rw_status rw_store_check(rw_store *store, const char *const *keys, size_t count, bool *present,
                         rw_error *error) {
  return rw_store_run(store, (operation){CODE(CHECK), keys, count, .flag = present}, error);
}

rw_status rw_store_wait(rw_store *store, const char *const *keys, size_t count, double timeout,
                        rw_error *error) {
  return rw_store_run(store, (operation){CODE(WAIT), keys, count, .timeout = timeout}, error);
}

rw_status rw_store_add(rw_store *store, const char *key, int64_t amount, int64_t *sum,
                       rw_error *error) {
  return rw_store_run(store, (operation){CODE(ADD), ONE_KEY(key), .amount = amount, .number = sum},
                      error);
}

rw_status rw_store_append(rw_store *store, const char *key, rw_bytes value, rw_error *error) {
  return rw_store_run(store, (operation){CODE(APPEND), ONE_KEY(key), ONE_VALUE(value)}, error);
}

rw_status rw_store_compare_set(rw_store *store, const char *key, rw_bytes expected,
                               rw_bytes desired, bool *swapped, rw_buffer **current,
                               rw_error *error) {
  rw_bytes both[] = {expected, desired};
  return rw_store_run(
      store,
      (operation){CODE(COMPARE_SET), ONE_KEY(key), both, 2, .flag = swapped, .result = current},
      error);
}

rw_status rw_store_delete(rw_store *store, const char *key, bool *existed, rw_error *error) {
  return rw_store_run(store, (operation){CODE(DELETE), ONE_KEY(key), .flag = existed}, error);
}

rw_status rw_store_key_count(rw_store *store, int64_t *count, rw_error *error) {
  return rw_store_run(store, (operation){CODE(KEY_COUNT), .number = count}, error);
}

rw_status rw_store_queue_push(rw_store *store, const char *key, rw_bytes value, rw_error *error) {
  return rw_store_run(store, (operation){CODE(QUEUE_PUSH), ONE_KEY(key), ONE_VALUE(value)}, error);
}

rw_status rw_store_queue_pop(rw_store *store, const char *key, double timeout, rw_buffer **value,
                             rw_error *error) {
  return rw_store_run(
      store, (operation){CODE(QUEUE_POP), ONE_KEY(key), .timeout = timeout, .result = value},
      error);
}

rw_status rw_store_queue_try_pop(rw_store *store, const char *key, rw_buffer **value,
                                 rw_error *error) {
  return rw_store_run(store, (operation){CODE(QUEUE_TRY_POP), ONE_KEY(key), .result = value},
                      error);
}

rw_status rw_store_queue_size(rw_store *store, const char *key, int64_t *size, rw_error *error) {
  return rw_store_run(store, (operation){CODE(QUEUE_SIZE), ONE_KEY(key), .number = size}, error);
}
