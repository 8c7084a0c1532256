/* A client of etcd's v3 API, on gRPC's C core. */
#include "coordinator/failover/etcd.h"

#include <grpc/credentials.h>
#include <grpc/impl/channel_arg_names.h>
#include <grpc/support/string_util.h>
#include <grpc/support/time.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/grpc/slices.h"
#include "common/grpc/stream.h"
#include "common/tls/certificate_provider.h"

/* For all but a transaction. It leaves time to renew a lease at a second member. */
static const rw_time usual_timeout = RW_SECOND;

enum { RECONNECT_MS = 250, KEEPALIVE_MS = 10 * 1000 };

struct rw_etcd {
  rw_etcd_options options;
  rw_provider *provider; /* NULL without a folder of certificates */
  grpc_channel *channels[RW_MAX_ENDPOINTS];
  atomic_size_t current;
};

rw_status rw_etcd_parse(const char *what, const char *urls, rw_etcd_options *options,
                        rw_error *error) {
  options->tls = strcasestr(urls, "https://") != NULL;
  size_t schemes = 0;
  for (const char *at = urls; (at = strstr(at, "://")) != NULL; at++) {
    schemes++;
  }
  const char *scheme = options->tls ? "https://" : "http://";
  if (rw_endpoints_parse(what, urls, scheme, &options->members, NULL) != RW_OK ||
      schemes != options->members.count) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "%s is \"%.200s\": give 1 to %d URLs with commas, all like https://HOST:PORT or "
                   "all like http://HOST:PORT",
                   what, urls, RW_MAX_ENDPOINTS);
  }
  return RW_OK;
}

static rw_status watch_folder(const char *certs, rw_provider **provider, rw_error *error) {
  rw_folder folder;
  RW_TRY(rw_folder_locate(certs, &folder, error));
  bool identity = access(folder.certificate.text, F_OK) == 0 || access(folder.key.text, F_OK) == 0;
  if (rw_provider_watch(&folder, identity, provider, error) != RW_OK) {
    rw_error_append(error,
                    "; for etcd, give a folder with its authority as ca.crt, and with tls.crt and "
                    "tls.key if it asks for a certificate");
    return error->code;
  }
  return RW_OK;
}

static grpc_channel *open_channel(const rw_endpoint *member,
                                  grpc_channel_credentials *credentials) {
  grpc_arg arguments[] = {
      {GRPC_ARG_INTEGER, GRPC_ARG_ENABLE_HTTP_PROXY, {.integer = 0}},
      {GRPC_ARG_INTEGER, GRPC_ARG_ENABLE_RETRIES, {.integer = 0}},
      {GRPC_ARG_INTEGER, GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, {.integer = INT_MAX}},
      {GRPC_ARG_INTEGER, GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, {.integer = RECONNECT_MS}},
      {GRPC_ARG_INTEGER, GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, {.integer = RECONNECT_MS}},
      {GRPC_ARG_INTEGER,
       GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS,
       {.integer = 4 * RECONNECT_MS}},
      /* Without these, a connection to a host that has vanished would be used for many minutes.
       * etcd takes a ping every 5 s at most. */
      {GRPC_ARG_INTEGER, GRPC_ARG_KEEPALIVE_TIME_MS, {.integer = KEEPALIVE_MS}},
      {GRPC_ARG_INTEGER, GRPC_ARG_KEEPALIVE_TIMEOUT_MS, {.integer = KEEPALIVE_MS}},
  };
  char target[sizeof(rw_address_text) + sizeof "dns:///"];
  (void)snprintf(target, sizeof target, "dns:///%s", rw_endpoint_format(member).text);
  return grpc_channel_create(target, credentials,
                             &(grpc_channel_args){RW_COUNT(arguments), arguments});
}

rw_status rw_etcd_create(const rw_etcd_options *options, rw_etcd **etcd, rw_error *error) {
  rw_provider *provider = NULL;
  if (options->tls && options->certs != NULL) {
    RW_TRY(watch_folder(options->certs, &provider, error));
  }
  grpc_tls_credentials_options *tls = options->tls ? grpc_tls_credentials_options_create() : NULL;
  if (provider != NULL) {
    rw_provider_attach(provider, tls);
  }
  grpc_channel_credentials *credentials =
      tls != NULL ? grpc_tls_credentials_create(tls) : grpc_insecure_credentials_create();
  *etcd = RW_NEW(rw_etcd);
  (*etcd)->options = *options;
  (*etcd)->provider = provider;
  for (size_t i = 0; i < options->members.count; i++) {
    (*etcd)->channels[i] = open_channel(&options->members.each[i], credentials);
  }
  grpc_channel_credentials_release(credentials);
  return RW_OK;
}

void rw_etcd_destroy(rw_etcd *etcd) {
  for (size_t i = 0; i < etcd->options.members.count; i++) {
    grpc_channel_destroy(etcd->channels[i]);
  }
  rw_provider_destroy(etcd->provider);
  free(etcd);
}

typedef struct exchange {
  const char *method;
  const void *request;
  const upb_MiniTable *layout;
  rw_time timeout;
  upb_Arena *arena;
  upb_StringView reply;
} exchange;

/* One message each way, which suits the stream that renews a lease too. Free `*details`. */
static grpc_status_code call_once(grpc_channel *channel, exchange *asked, char **details) {
  rw_buffer *encoded = rw_message_encode(asked->request, asked->layout, rw_arena_create());
  if (encoded == NULL) {
    *details = gpr_strdup("no memory here for the request");
    return GRPC_STATUS_RESOURCE_EXHAUSTED;
  }
  grpc_completion_queue *queue = grpc_completion_queue_create_for_pluck(NULL);
  grpc_call *call = grpc_channel_create_call(
      channel, NULL, GRPC_PROPAGATE_DEFAULTS, queue, grpc_slice_from_static_string(asked->method),
      NULL, gpr_time_from_nanos(asked->timeout, GPR_TIMESPAN), NULL);
  grpc_byte_buffer *request = rw_slices_create();
  rw_slices_append_all(request, encoded);
  /* A member that is cut off from the others then fails at once. */
  grpc_metadata require_leader = {.key = grpc_slice_from_static_string("hasleader"),
                                  .value = grpc_slice_from_static_string("true")};
  grpc_metadata_array headers = {0};
  grpc_metadata_array trailers = {0};
  grpc_byte_buffer *reply = NULL;
  grpc_status_code code = GRPC_STATUS_INTERNAL;
  grpc_slice text = grpc_empty_slice();
  grpc_op steps[] = {
      {GRPC_OP_SEND_INITIAL_METADATA, .data.send_initial_metadata = {1, &require_leader}},
      {GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = request},
      {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
      {GRPC_OP_RECV_INITIAL_METADATA, .data.recv_initial_metadata = {&headers}},
      {GRPC_OP_RECV_MESSAGE, .data.recv_message = {&reply}},
      {GRPC_OP_RECV_STATUS_ON_CLIENT,
       .data.recv_status_on_client = {&trailers, &code, &text, NULL}},
  };
  if (grpc_call_start_batch(call, steps, RW_COUNT(steps), call, NULL) == GRPC_CALL_OK) {
    grpc_completion_queue_pluck(queue, call, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
  }
  *details = grpc_slice_to_c_string(text);
  if (reply == NULL && code == GRPC_STATUS_OK) {
    code = GRPC_STATUS_UNAVAILABLE;
  } else if (reply != NULL && !rw_slices_try_flatten(reply, asked->arena, &asked->reply)) {
    free(*details);
    *details = gpr_strdup("no memory here for its answer");
    code = GRPC_STATUS_RESOURCE_EXHAUSTED;
  }
  grpc_slice_unref(text);
  grpc_byte_buffer_destroy(reply);
  grpc_byte_buffer_destroy(request);
  rw_buffer_unref(encoded);
  grpc_metadata_array_destroy(&headers);
  grpc_metadata_array_destroy(&trailers);
  grpc_call_unref(call);
  grpc_completion_queue_destroy(queue);
  return code;
}

static rw_status explain(const rw_etcd *etcd, grpc_status_code code, const char *details,
                         rw_error *error) {
  if (strstr(details, "database space exceeded") != NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "has filled its database (--quota-backend-bytes): compact and defragment it, "
                   "run `etcdctl alarm disarm`, and set etcd_quota no higher than its limit");
  }
  if (strstr(details, "request is too large") != NULL) {
    return rw_fail(error, RW_OUT_OF_RANGE, "takes too little at once (--max-request-bytes)");
  }
  if (strstr(details, "lease not found") != NULL) {
    return rw_fail(error, RW_NOT_FOUND, "has let our lease run out");
  }
  if (strstr(details, "revision has been compacted") != NULL) {
    return rw_fail(error, RW_NOT_FOUND, "has compacted that revision");
  }
  if (code == GRPC_STATUS_PERMISSION_DENIED || code == GRPC_STATUS_UNAUTHENTICATED ||
      code == GRPC_STATUS_INVALID_ARGUMENT || code == GRPC_STATUS_UNIMPLEMENTED) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "refuses us (%s): it must be etcd 3.4 or later, and let our certificate's user "
                   "read and write the prefix",
                   details);
  }
  const char *cause = rw_stream_failure_cause(details);
  if (code != GRPC_STATUS_UNAVAILABLE || strstr(details, "etcdserver") != NULL ||
      strcmp(cause, "connection refused") == 0) {
    return rw_fail(error, RW_UNAVAILABLE, "does not answer (%s)",
                   code == GRPC_STATUS_DEADLINE_EXCEEDED ? "timed out" : cause);
  }
  return rw_fail(error, RW_UNAVAILABLE, "does not answer (%s): check its address, and %s", cause,
                 etcd->options.tls ? "that it has TLS and accepts the files of --etcd-certs"
                                   : "whether it wants https://");
}

static rw_status ask(rw_etcd *etcd, exchange *asked, rw_error *error) {
  RW_ASSERT_NO_LOCKS();
  size_t index = etcd->current;
  char *details = NULL;
  grpc_status_code code = call_once(etcd->channels[index], asked, &details);
  rw_status status = code == GRPC_STATUS_OK ? RW_OK : explain(etcd, code, details, error);
  free(details);
  if (status != RW_OK) {
    rw_fail(error, status, "etcd at %s %s",
            rw_endpoint_format(&etcd->options.members.each[index]).text, error->message);
  }
  if (status == RW_UNAVAILABLE) {
    atomic_compare_exchange_strong(&etcd->current, &index,
                                   (index + 1) % etcd->options.members.count);
  }
  return status;
}

static rw_status check_parsed(const void *reply, rw_error *error) {
  return reply != NULL ? RW_OK
                       : rw_fail(error, RW_FAILED_PRECONDITION,
                                 "the answer is not etcd's: check its address");
}

rw_status rw_etcd_transact(rw_etcd *etcd, const etcd_Txn *txn, rw_time timeout, upb_Arena *arena,
                           const etcd_TxnResult **result, rw_error *error) {
  exchange asked = {"/etcdserverpb.KV/Txn", txn, &etcd__Txn_msg_init, timeout, .arena = arena};
  RW_TRY(ask(etcd, &asked, error));
  *result = etcd_TxnResult_parse_ex(asked.reply.data, asked.reply.size, NULL,
                                    kUpb_DecodeOption_AliasString, arena);
  return check_parsed(*result, error);
}

/* Frees `arena`. Unless `lease` is NULL, the reply is a Lease, which fills `*lease` and `*ttl`. */
static rw_status ask_briefly(rw_etcd *etcd, const char *method, const void *request,
                             const upb_MiniTable *layout, upb_Arena *arena, int64_t *lease,
                             rw_time *ttl, rw_error *error) {
  exchange asked = {method, request, layout, usual_timeout, .arena = arena};
  rw_status status = ask(etcd, &asked, error);
  if (status == RW_OK && lease != NULL) {
    const etcd_Lease *reply = etcd_Lease_parse(asked.reply.data, asked.reply.size, arena);
    status = check_parsed(reply, error);
    *lease = reply == NULL ? 0 : etcd_Lease_id(reply);
    *ttl = reply == NULL ? 0 : rw_span((double)etcd_Lease_seconds(reply));
  }
  upb_Arena_Free(arena);
  return status;
}

rw_status rw_etcd_compact(rw_etcd *etcd, int64_t revision, rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  etcd_Compaction *request = etcd_Compaction_new(arena);
  etcd_Compaction_set_revision(request, revision);
  return ask_briefly(etcd, "/etcdserverpb.KV/Compact", request, &etcd__Compaction_msg_init, arena,
                     NULL, NULL, error);
}

rw_status rw_etcd_grant(rw_etcd *etcd, rw_time *ttl, int64_t *lease, rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  etcd_LeaseGrantRequest *request = etcd_LeaseGrantRequest_new(arena);
  etcd_LeaseGrantRequest_set_seconds(request, *ttl / RW_SECOND);
  return ask_briefly(etcd, "/etcdserverpb.Lease/LeaseGrant", request,
                     &etcd__LeaseGrantRequest_msg_init, arena, lease, ttl, error);
}

/* With `life`, the reply is a Lease. */
static rw_status ask_about(rw_etcd *etcd, const char *method, int64_t lease, rw_time *ttl,
                           rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  etcd_LeaseId *request = etcd_LeaseId_new(arena);
  etcd_LeaseId_set_id(request, lease);
  return ask_briefly(etcd, method, request, &etcd__LeaseId_msg_init, arena,
                     ttl == NULL ? NULL : &lease, ttl, error);
}

rw_status rw_etcd_renew(rw_etcd *etcd, int64_t lease, rw_error *error) {
  rw_time ttl = 0;
  RW_TRY(ask_about(etcd, "/etcdserverpb.Lease/LeaseKeepAlive", lease, &ttl, error));
  return ttl > 0 ? RW_OK : rw_fail(error, RW_NOT_FOUND, "etcd has let our lease run out");
}

rw_status rw_etcd_revoke(rw_etcd *etcd, int64_t lease, rw_error *error) {
  return ask_about(etcd, "/etcdserverpb.Lease/LeaseRevoke", lease, NULL, error);
}

const etcd_Pair *const *rw_etcd_pairs(const etcd_TxnResult *result, size_t index, size_t *count) {
  const etcd_Outcome *const *outcomes = etcd_TxnResult_outcomes(result, count);
  const etcd_Pairs *got = index < *count ? etcd_Outcome_got(outcomes[index]) : NULL;
  *count = 0;
  return got == NULL ? NULL : etcd_Pairs_pairs(got, count);
}

const etcd_Pair *rw_etcd_pair(const etcd_TxnResult *result, size_t index) {
  size_t count = 0;
  const etcd_Pair *const *pairs = rw_etcd_pairs(result, index, &count);
  return count == 0 ? NULL : pairs[0];
}
