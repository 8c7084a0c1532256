/* The arguments of our gRPC channels and servers, each with its reason. */
#include "common/grpc/channel_and_server.h"

#include <grpc/impl/channel_arg_names.h>
#include <stdio.h>
#include <string.h>

#include "common/base/memory.h"
#include "common/base/thread.h"
#include "common/net/descriptor_limit.h"

/* Heartbeats find dead peers. These pings only keep firewalls from forgetting idle connections. */
enum { KEEPALIVE_MS = 60 * 1000 };

/* The bytes in flight on a stream. gRPC decrypts all that has arrived in one step, and left to
 * itself it lets that grow to tens of megabytes, behind which heartbeats and small calls wait. */
enum { WINDOW = 1024 * 1024 };

/* Every stream of every tenant may hold this much unread. */
enum { SHARED_WINDOW = 64 * 1024 };

/* A connection keeps several buffers that each come to hold its largest TLS record, and a shared
 * coordinator has thousands of connections. */
enum { RECORD = 16 * 1024, SHARED_RECORD = 4 * 1024 };

/* gRPC frees the connections that have ended only after it has accepted all that wait. This many,
 * two of Linux's listen queues, may pile up before it refuses new ones. */
enum { MAX_UNFREED = 8192 };

enum { MAX_CONNECTION_AGE_S = 600 };

static grpc_arg integer(const char *key, int64_t value) {
  return (grpc_arg){GRPC_ARG_INTEGER, (char *)key, {.integer = (int)RW_MIN(value, INT_MAX - 1)}};
}

/* gRPC closes a connection whose ping goes unanswered, and a frozen worker that is not yet lost
 * must keep its calls. The floor is for a large job, whose timeout is known only later. */
#define PING_TIMEOUT_MS "grpc.http2.ping_timeout_ms"
static int64_t ping_timeout_ms(const rw_runtime *runtime) {
  return 2 * RW_MAX(runtime->job_timeout / RW_MILLISECOND, 300 * 1000);
}

/* When a job's workers all dial each other on few cores, their handshakes advance together. If
 * those timed out before the calls do, all would start again, and none would ever end. */
static int64_t handshake_timeout_ms(const rw_runtime *runtime, bool within_job) {
  rw_time timeout = RW_MAX(runtime->settings.connect_timeout, 20 * RW_SECOND);
  return RW_MAX(timeout, within_job ? rw_runtime_peer_timeout(runtime) : 0) / RW_MILLISECOND;
}

grpc_channel *rw_channel_create(const rw_runtime *runtime, const rw_dial *dial) {
  const rw_address *address = dial->address;
  grpc_arg arguments[] = {
      integer(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1),
      integer(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
      /* Only we can tell whether a call is safe to send again. */
      integer(GRPC_ARG_ENABLE_RETRIES, 0),
      integer(GRPC_ARG_ENABLE_CHANNELZ, 0),
      integer(GRPC_ARG_HTTP2_BDP_PROBE, 0),
      integer(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, WINDOW),
      integer(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, INT_MAX),
      /* In spite of its name, the time that one attempt to connect may take. */
      integer(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS,
              handshake_timeout_ms(runtime, dial->user_timeout > 0)),
      integer(GRPC_ARG_KEEPALIVE_TIME_MS, KEEPALIVE_MS),
      /* gRPC makes this the socket's TCP_USER_TIMEOUT too. */
      integer(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, dial->user_timeout > 0
                                                 ? dial->user_timeout / RW_MILLISECOND
                                                 : ping_timeout_ms(runtime)),
      integer(PING_TIMEOUT_MS, ping_timeout_ms(runtime)),
      integer(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
  };
  char target[sizeof(rw_address_text) + sizeof "ipv6:"];
  (void)snprintf(target, sizeof target, "%s:%s", strchr(address->ip, ':') ? "ipv6" : "ipv4",
                 rw_address_format(address).text);
  const rw_credentials *credentials =
      dial->credentials != NULL ? dial->credentials : runtime->credentials;
  sigset_t mask = rw_signals_block(); /* gRPC starts its threads with the first channel or server */
  grpc_channel *channel =
      grpc_channel_create(target, rw_credentials_for_channel(credentials, dial->expected),
                          &(grpc_channel_args){RW_COUNT(arguments), arguments});
  rw_signals_restore(&mask);
  return channel;
}

/* A stock client shows a renewed certificate only on a new connection, so it is asked to make one
 * now and then. The lifetime of its certificates is estimated from that of ours. */
static int64_t connection_age_ms(const rw_runtime *runtime) {
  time_t life = rw_credentials_expiry(runtime->credentials) - time(NULL);
  return 1000 * RW_MAX(RW_MIN(life / 4, MAX_CONNECTION_AGE_S), 1);
}

grpc_server *rw_grpc_server_create(const rw_runtime *runtime, const rw_port_limits *limits) {
  grpc_arg arguments[] = {
      /* Or two jobs would share a port, each getting some of the connections. */
      integer(GRPC_ARG_ALLOW_REUSEPORT, 0),
      rw_accept_hook_argument(limits->on_accept),
      integer(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS,
              RW_MIN((int64_t)limits->connections + MAX_UNFREED, rw_descriptors_for_accepting())),
      integer(GRPC_ARG_MAX_CONCURRENT_STREAMS, limits->shared ? 16 : 1024),
      integer(GRPC_ARG_MAX_CONNECTION_IDLE_MS, KEEPALIVE_MS),
      /* Calls that are open by then go on for as long as they like. */
      integer(GRPC_ARG_MAX_CONNECTION_AGE_MS, connection_age_ms(runtime)),
      integer(GRPC_ARG_ENABLE_CHANNELZ, 0),
      integer(GRPC_ARG_HTTP2_BDP_PROBE, 0),
      integer(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, limits->shared ? SHARED_WINDOW : WINDOW),
      integer(GRPC_ARG_TSI_MAX_FRAME_SIZE, limits->shared ? SHARED_RECORD : RECORD),
      integer(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, (int64_t)limits->max_message),
      integer(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, handshake_timeout_ms(runtime, !limits->shared)),
      integer(GRPC_ARG_KEEPALIVE_TIME_MS, KEEPALIVE_MS),
      integer(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, ping_timeout_ms(runtime)),
      integer(PING_TIMEOUT_MS, ping_timeout_ms(runtime)),
      integer(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1),
      integer(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
      /* No limit, so never `too_many_pings`. */
      integer(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0),
  };
  sigset_t mask = rw_signals_block();
  grpc_server *server =
      grpc_server_create(&(grpc_channel_args){RW_COUNT(arguments), arguments}, NULL);
  rw_signals_restore(&mask);
  return server;
}
