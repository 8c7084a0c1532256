/* A service: a function that all workers add together, and remove once its requests have ended. */
#include <inttypes.h>
#include <rankwire/service.h>
#include <stdio.h>
#include <string.h>

#include "agent/coordination/collective.h"
#include "agent/quiescence.h"
#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/text.h"
#include "common/runtime/grpc_lifetime.h"
#include "server/server.h"

typedef struct outstanding {
  rw_service *service;
  rw_reply_fn done;
  void *tag;
  rw_future *future;
  int refs; /* the sender, and the callback */
  LIST_ENTRY(outstanding) requests;
} outstanding;

struct rw_service {
  rw_agent *agent;
  rw_handler_fn handler;
  void *context;
  uint64_t generation;
  char name[RW_MAX_SERVICE_NAME + 1];
  char function[RW_MAX_NAME + 1];

  rw_mutex lock;
  pthread_cond_t idle;
  LIST_HEAD(, outstanding) requests; /* those that have a future */
  size_t busy;                       /* requests outstanding, and handlers running */
  uint64_t total;                    /* of both, ever */
  bool closed;
};

static _Thread_local const rw_service *current_service;

static bool begin_work(rw_service *service) {
  rw_lock(&service->lock);
  bool open = !service->closed;
  service->busy += open;
  service->total += open;
  rw_unlock(&service->lock);
  return open;
}

static void end_work_and_unlock(rw_service *service) {
  RW_ASSERT_HELD(&service->lock);
  RW_ASSERT(service->busy > 0);
  if (--service->busy == 0) {
    pthread_cond_signal(&service->idle);
  }
  rw_unlock(&service->lock);
}

static void handle(rw_call *call, void *context) {
  rw_service *service = context;
  if (rw_call_worker(call) == NULL) {
    rw_call_fail(call, RW_PERMISSION_DENIED, "only the job's workers may send to a service");
  } else if (service->generation != rw_agent_generation(service->agent) || !begin_work(service)) {
    rw_call_fail(call, RW_ABORTED, "the service has been removed, or the job has regrouped");
  } else {
    RW_ASSERT_NO_LOCKS();
    current_service = service;
    service->handler(call, service->context);
    current_service = NULL;
    rw_lock(&service->lock);
    end_work_and_unlock(service);
  }
}

static void unref_and_unlock(outstanding *sent) {
  rw_service *service = sent->service;
  RW_ASSERT_HELD(&service->lock);
  if (--sent->refs > 0) {
    rw_unlock(&service->lock);
    return;
  }
  if (sent->future != NULL) {
    LIST_REMOVE(sent, requests);
    rw_future_release(sent->future);
  }
  free(sent);
  end_work_and_unlock(service);
}

static void on_reply(rw_buffer *reply, const rw_error *error, void *context) {
  outstanding *sent = context;
  if (sent->done != NULL) {
    RW_ASSERT_NO_LOCKS();
    current_service = sent->service;
    sent->done(reply, error, sent->tag);
    current_service = NULL;
  }
  rw_lock(&sent->service->lock);
  unref_and_unlock(sent);
}

rw_status rw_service_send(rw_service *service, rw_rank to, rw_buffer *request, double timeout,
                          rw_reply_fn done, void *tag, rw_error *error) {
  RW_TRY(rw_check_not_forked(error));
  if (service->generation != rw_agent_generation(service->agent)) {
    return rw_fail(
        error, RW_ABORTED,
        "the job has regrouped since service \"%s\" was added: remove it, and add it again",
        service->name);
  }
  if (!begin_work(service)) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "service \"%s\" has been removed", service->name);
  }
  outstanding *sent = RW_NEW(outstanding);
  *sent = (outstanding){.service = service, .done = done, .tag = tag, .refs = 2};
  rw_future *future = NULL;
  rw_status status =
      rw_client_start(rw_agent_client(service->agent), rw_to_rank(to), service->function, request,
                      timeout, on_reply, sent, &future, error);
  rw_lock(&service->lock);
  if (status == RW_OK) {
    sent->future = future;
    LIST_INSERT_HEAD(&service->requests, sent, requests);
    if (service->closed) {
      rw_future_cancel(future);
    }
  } else {
    sent->refs--;
  }
  unref_and_unlock(sent);
  return status;
}

static rw_status await_all_added(rw_service *service, rw_time deadline, rw_error *error) {
  rw_request request;
  rankwire_v1_Arrival *arrival =
      rw_agent_arrival(service->agent, &request, rankwire_v1_Arrival_SERVICE_ADD, service->name);
  rankwire_v1_Arrival_set_generation(arrival, service->generation);
  rw_request_send(&request, rw_agent_control(service->agent));
  rw_status status = rw_request_finish(&request, deadline, error);
  rw_request_free(&request);
  return status;
}

/* Frees the service, and on a failure says what was being done. */
static rw_status destroy(rw_service *service, rw_status status, const char *verb, rw_time span,
                         rw_error *error) {
  rw_agent_explain(status, error, span, "%s service \"%s\"", verb, service->name);
  rw_lock(&service->lock);
  service->closed = true;
  LIST_EACH (sent, &service->requests, requests) {
    rw_future_cancel(sent->future);
  }
  while (service->busy > 0) {
    rw_pool_wait(rw_agent_runtime(service->agent)->pool, &service->idle, &service->lock, RW_NEVER);
  }
  rw_unlock(&service->lock);
  rw_server_unregister(rw_agent_server(service->agent), service->function);
  free(service);
  return status;
}

rw_status rw_service_add(rw_agent *agent, const char *name, rw_handler_fn handler, void *context,
                         double timeout, rw_service **service, rw_error *error) {
  agent = rw_agent_job(agent);
  RW_TRY(rw_agent_await_membership(agent, timeout, error));
  rw_time span = rw_agent_runtime(agent)->settings.join_timeout;
  RW_TRY(rw_check_not_forked(error));
  RW_TRY(rw_timeout_resolve(timeout, &span, error));
  RW_TRY(rw_name_check_string("service", name, error));
  if (strlen(name) > RW_MAX_SERVICE_NAME || handler == NULL) {
    return rw_fail(error, RW_INVALID_ARGUMENT,
                   "a service needs a handler, and a name of at most %d bytes",
                   RW_MAX_SERVICE_NAME);
  }
  rw_service *added = RW_NEW(rw_service);
  *added = (rw_service){agent, handler, context, .generation = rw_agent_generation(agent)};
  rw_text_copy(added->name, sizeof added->name, name);
  (void)snprintf(added->function, sizeof added->function, "rankwire.service/%" PRIu64 "/%s",
                 added->generation, name);
  rw_mutex_init(&added->lock, RW_LOCK_SERVICE);
  rw_cond_init(&added->idle);
  if (rw_server_register_for_workers(rw_agent_server(agent), added->function, handle, added,
                                     NULL) != RW_OK) {
    free(added);
    return rw_fail(error, RW_ALREADY_EXISTS, "service \"%s\" has been added already", name);
  }
  /* Nobody can send before we have arrived. */
  rw_service *before = *service;
  *service = added;
  rw_status status = await_all_added(added, rw_after(span), error);
  if (status != RW_OK) {
    *service = before;
    return destroy(added, status, "adding", span, error);
  }
  return RW_OK;
}

static rw_status check_idle(void *context, uint64_t *total, rw_error *error) {
  rw_service *service = context;
  rw_lock(&service->lock);
  size_t busy = service->busy;
  *total = service->total;
  rw_unlock(&service->lock);
  return busy == 0 ? RW_OK
                   : rw_fail(error, RW_DEADLINE_EXCEEDED,
                             "%zu requests are outstanding at this worker", busy);
}

rw_status rw_service_remove(rw_service *service, double timeout, rw_error *error) {
  rw_time span = rw_agent_runtime(service->agent)->settings.join_timeout;
  RW_TRY(rw_check_not_forked(error));
  if (current_service == service) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "cannot remove service \"%s\" from its own handler or callback: have another "
                   "thread do it",
                   service->name);
  }
  rw_status status = rw_timeout_resolve(timeout, &span, error);
  if (status == RW_OK && service->generation == rw_agent_generation(service->agent)) {
    rw_quiescence requests = {
        check_idle,          service, rankwire_v1_Arrival_SERVICE_SETTLE, service->name,
        service->generation, NULL};
    status = rw_quiescence_await(service->agent, &requests, rw_after(span), error);
  }
  return destroy(service, status, "removing", span, error);
}
