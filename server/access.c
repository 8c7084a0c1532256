#include "server/access.h"

#include "common/base/error.h"
#include "common/base/message.h"
#include "common/rpc/methods.h"
#include "common/trust/identity.h"

#define ROLE(name) (1U << (unsigned)RW_ROLE_##name)

static const struct {
  const char *path;
  unsigned roles;
} methods[RW_METHODS] = {
    [RW_METHOD_SEND] = {RW_PATH_SEND, ROLE(WORKER) | ROLE(CLIENT)},
    [RW_METHOD_INVOKE] = {RW_PATH_INVOKE, ROLE(WORKER) | ROLE(CLIENT)},
    [RW_METHOD_EXCHANGE] = {RW_PATH_EXCHANGE, ROLE(WORKER) | ROLE(CLIENT)},
    [RW_METHOD_ATTEND] = {RW_PATH_ATTEND, ROLE(WORKER)},
    [RW_METHOD_GET_STATUS] = {RW_PATH_GET_STATUS,
                              ROLE(WORKER) | ROLE(CLIENT) | ROLE(OBSERVER) | ROLE(ADMIN)},
    [RW_METHOD_FOLLOW] = {RW_PATH_FOLLOW, ROLE(WORKER)},
};

rw_method rw_method_find(upb_StringView path) {
  rw_method method = RW_METHOD_SEND;
  while (method < RW_METHODS && !rw_view_equals(path, methods[method].path)) {
    method++;
  }
  return method;
}

rw_status rw_access_check(rw_method method, const rw_identity *caller, const rw_identity *self,
                          rw_error *error) {
  if (!rw_identity_covers(caller, self->tenant, self->job)) {
    return rw_fail(error, RW_PERMISSION_DENIED,
                   "%s may not call here: this address belongs to job \"%s\" (tenant \"%s\"); "
                   "check the address, RANKWIRE_JOB and the certificate",
                   rw_identity_describe(caller).text, self->job, self->tenant);
  }
  if ((methods[method].roles & (1U << (unsigned)caller->role)) == 0) {
    return rw_fail(error, RW_PERMISSION_DENIED,
                   "the %s role may not call %s: use a certificate of another role",
                   rw_role_name(caller->role), methods[method].path);
  }
  return RW_OK;
}

rw_status rw_access_check_job(upb_StringView job, const rw_identity *self, rw_error *error) {
  if (job.size == 0 || rw_view_equals(job, self->job)) {
    return RW_OK;
  }
  return rw_fail(error, RW_PERMISSION_DENIED,
                 "this address is taken by job \"%s\", not \"%.*s\": check RANKWIRE_JOB, and give "
                 "each job its own port",
                 self->job, RW_VIEW(job));
}
