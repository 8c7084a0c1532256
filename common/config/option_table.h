/* Every option but `workers`, declared once. Its variable, default, range and Python keyword follow
 * from its row. tests/common/config/option_table_test.py checks the rows against rw_options,
 * Python's signature and docs/settings.md. */
#pragma once

/* X(field, variable): options that have rules of their own in settings.c or placement.c. */
#define RW_SPECIAL_OPTIONS(X)                \
  X(name, NULL)                              \
  X(rank, "RANKWIRE_RANK")                   \
  X(world_size, "RANKWIRE_WORLD_SIZE")       \
  X(local_rank, "RANKWIRE_LOCAL_RANK")       \
  X(job, "RANKWIRE_JOB")                     \
  X(group, "RANKWIRE_GROUP")                 \
  X(join_running, "RANKWIRE_JOIN_RUNNING")   \
  X(master, "RANKWIRE_MASTER")               \
  X(coordinator, "RANKWIRE_COORDINATOR")     \
  X(listen, "RANKWIRE_LISTEN")               \
  X(ifname, "RANKWIRE_IFNAME")               \
  X(advertise, "RANKWIRE_ADVERTISE")         \
  X(transport, "RANKWIRE_TRANSPORT")         \
  X(secret, "RANKWIRE_SECRET")               \
  X(certs, "RANKWIRE_CERTS")                 \
  X(insecure, "RANKWIRE_INSECURE")           \
  X(trust_domains, "RANKWIRE_TRUST_DOMAINS") \
  X(progress_name, NULL)                     \
  X(evict_stalled, "RANKWIRE_EVICT_STALLED") \
  X(metrics, "RANKWIRE_METRICS")             \
  X(audit_log, "RANKWIRE_AUDIT_LOG")

/* X(field, variable, type in rw_settings, default, lowest, highest): options that need no other
 * code. In rw_options a time is unset at 0, and an integer at one less than its lowest value. */
#define RW_NUMERIC_OPTIONS(X)                                                \
  X(threads, NULL, int, 16, 1, 4096)                                         \
  X(connections, NULL, int, 1, 1, 64)                                        \
  X(connect_retries, NULL, int, 5, 0, 1000000)                               \
  X(join_timeout, NULL, rw_time, 900, 0, INFINITY)                           \
  X(connect_timeout, NULL, rw_time, 10, 0, INFINITY)                         \
  X(call_timeout, NULL, rw_time, 500, 0, INFINITY)                           \
  X(close_wait, NULL, rw_time, 1, 0, INFINITY)                               \
  X(heartbeat_timeout, "RANKWIRE_HEARTBEAT_TIMEOUT", rw_time, 5, 0.1, 86400) \
  X(stall_timeout, "RANKWIRE_STALL_TIMEOUT", rw_time, 0, 0, INFINITY)        \
  X(max_payload, NULL, uint64_t, 16 * RW_GIB, 1, 1024 * RW_GIB)              \
  X(max_client_payload, NULL, uint64_t, 64 * RW_MIB, 1, RW_GIB)              \
  X(queue_bytes, NULL, uint64_t, 32 * RW_MIB, 1, 1024 * RW_GIB)              \
  X(bulk_port, "RANKWIRE_BULK_PORT", int, 0, 1, 65535)                       \
  X(max_value, "RANKWIRE_MAX_VALUE", uint64_t, 64 * RW_MIB, 1, 512 * RW_MIB)

#define RW_OPTIONS(X) RW_SPECIAL_OPTIONS(X) RW_NUMERIC_OPTIONS(X)

#define RW_VARIABLE_FIELD(field, ...) const char *field;
extern const struct rw_variables {
  RW_OPTIONS(RW_VARIABLE_FIELD)
} rw_variables;

/* The rw_value of a text option, of an option's variable, and of the first of those that is set. */
#define RW_FROM_OPTION(options, field) rw_value_of("the option " #field, (options)->field)
#define RW_FROM_VARIABLE(field) rw_value_from_variable(rw_variables.field)
#define RW_FROM_EITHER(options, field) \
  rw_value_or(RW_FROM_OPTION(options, field), RW_FROM_VARIABLE(field))
