/* A launcher is the head of its job if it is node 0, and otherwise follows that one; on a
 * standalone coordinator each is independent. In any role it takes its supervisor's reports from
 * the mailbox, and puts orders there. */
#pragma once

#include "common/net/host.h"
#include "launcher/node_links.h"

/* How often a launcher says whom it waits for. */
#define RW_WAIT_REMINDER (10 * RW_SECOND)

/* The parts of a launcher that a role borrows. */
typedef struct rw_launcher {
  rw_run_options *options; /* with `any_rank`, a follower writes the rank that it is given */
  rw_runtime *runtime;
  rw_mailbox *mailbox;
  rw_launcher_links *links;
} rw_launcher;

typedef struct rw_node_role rw_node_role;
struct rw_node_role {
  rw_endpoint coordinator; /* as the workers dial it; if that is standalone, only MASTER_ADDR */
  /* A report of our supervisor's, or anything from a link. The caller releases a closed link. */
  void (*take)(rw_node_role *role, const rw_launcher_event *event);
  /* At least ten times a second. `awake` is the time since the start, less any suspension. */
  void (*tick)(rw_node_role *role, rw_time awake);
  void (*destroy)(rw_node_role *role);
};

/* Hosts the coordinator and the policy, and lets the other nodes in. `master` is zero without
 * --master. RW_ALREADY_EXISTS if its port is taken. */
RW_MUST_USE rw_status rw_head_create(const rw_launcher *launcher, const rw_master_choice *master,
                                     rw_node_role **role, rw_error *error);

/* Supervises this node's workers alone, with what the standalone coordinator says of the job. */
RW_MUST_USE rw_status rw_independent_create(const rw_launcher *launcher, rw_node_role **role,
                                            rw_error *error);

/* Dials the head until it answers, and relays messages both ways. */
rw_node_role *rw_follower_create(const rw_launcher *launcher);
