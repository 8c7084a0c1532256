/* The settings of an agent, a server or a client. */
#ifndef RANKWIRE_OPTIONS_H
#define RANKWIRE_OPTIONS_H

#include <math.h>
#include <rankwire/worker_table.h>
#include <stdbool.h>

/* Times are in seconds. */
#define RW_DEFAULT_TIMEOUT 0.0
#define RW_NO_TIMEOUT ((double)INFINITY)

/* Start from RW_OPTIONS_INIT. A field left as it is takes its value from the RANKWIRE_ variable
 * named beside it, then from the launcher's own variables, then from its default. Everything is
 * copied. A NULL `rw_options *` means RW_OPTIONS_INIT. Fields are only ever appended. */
typedef struct rw_options {
  size_t size;

  /* Place in the job. */
  const char *name;   /* "worker<rank>" */
  rw_rank rank;       /* RANKWIRE_RANK */
  int32_t world_size; /* RANKWIRE_WORLD_SIZE; 1 */
  rw_rank local_rank; /* RANKWIRE_LOCAL_RANK */
  const char *job;    /* RANKWIRE_JOB; the certificate's job; the launcher's job id; "default" */

  /* How the workers find each other: at most one of these three. */
  const char *master;             /* RANKWIRE_MASTER: where rank 0 hosts the coordinator */
  const char *coordinator;        /* RANKWIRE_COORDINATOR: one that runs; or a list with commas */
  const rw_worker_table *workers; /* every worker's address, known beforehand */

  /* This worker's own address. */
  const char *listen;    /* RANKWIRE_LISTEN: "host" or "host:port" */
  const char *ifname;    /* RANKWIRE_IFNAME: the network interface to use */
  const char *advertise; /* RANKWIRE_ADVERTISE: "host" or "host:port" that peers are told */
  const char *transport; /* RANKWIRE_TRANSPORT: "auto" or "grpc" */

  /* Credentials. */
  const char *secret; /* RANKWIRE_SECRET; a private file, made on first use */
  const char *certs;  /* RANKWIRE_CERTS: a folder with ca.crt, tls.crt and tls.key */
  bool insecure;      /* RANKWIRE_INSECURE: no TLS, so anyone who can connect is trusted */

  int32_t threads;         /* handlers that run at once; 16 */
  int32_t connections;     /* connections to each peer; 1 */
  int32_t connect_retries; /* further attempts after a connection fails; 5 */

  double join_timeout;      /* 900 */
  double connect_timeout;   /* 10 */
  double call_timeout;      /* 500 */
  double close_wait;        /* how long a server that stops lets its calls finish; 1 */
  double heartbeat_timeout; /* RANKWIRE_HEARTBEAT_TIMEOUT; 5 */

  uint64_t max_payload;        /* bytes in a request or reply between workers; 16 GiB */
  uint64_t max_client_payload; /* bytes in a request from the client role or a stock one; 64 MiB */
  uint64_t queue_bytes;        /* requests that may wait for one peer, at each end; 32 MiB */
  uint64_t max_value; /* RANKWIRE_MAX_VALUE: bytes in a store or collective value; 64 MiB */

  /* The job takes these two from whichever workers set them, and refuses one that disagrees. */
  double stall_timeout;      /* RANKWIRE_STALL_TIMEOUT: without progress, until STALLED; never */
  const char *progress_name; /* the counter that is monitored; "step" */

  /* RANKWIRE_JOIN_RUNNING: be let into a job that is already running, at its next regroup. A worker
   * that has the name of a lost one is, even without this. */
  bool join_running;

  /* For operators. Both are off by default, and a standalone client ignores them. */
  const char *metrics;   /* RANKWIRE_METRICS: "host:port"; the local rank is added to the port */
  const char *audit_log; /* RANKWIRE_AUDIT_LOG: a file to append JSON lines to */

  /* RANKWIRE_TRUST_DOMAINS: SPIFFE trust domains, with commas, whose identities are accepted as
   * well as those of this process's own domain. */
  const char *trust_domains;

  /* RANKWIRE_BULK_PORT: the port for large payloads, to which the local rank is added; any */
  int32_t bulk_port;

  /* RANKWIRE_GROUP: this worker's named group, after which it is named by default. With an address
   * and no rank, it joins a job that is running. */
  const char *group;

  /* RANKWIRE_EVICT_STALLED: the job declares the worker that a stall is blamed on LOST. It needs
   * `stall_timeout`. */
  bool evict_stalled;
} rw_options;

#define RW_OPTIONS_INIT \
  {.size = sizeof(rw_options), .rank = RW_NO_RANK, .local_rank = RW_NO_RANK, .connect_retries = -1}

#endif
