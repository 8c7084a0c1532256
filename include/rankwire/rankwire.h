/* The whole C API. */
#ifndef RANKWIRE_RANKWIRE_H
#define RANKWIRE_RANKWIRE_H

#include <rankwire/agent.h>
#include <rankwire/collective.h>
#include <rankwire/cuda.h>
#include <rankwire/group.h>
#include <rankwire/membership.h>
#include <rankwire/monitor.h>
#include <rankwire/nccl.h>
#include <rankwire/ring.h>
#include <rankwire/service.h>
#include <rankwire/snapshot.h>
#include <rankwire/store.h>

#endif
