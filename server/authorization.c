/* The table of methods and the roles that may call them, and the checks of tenant and job. */
#include "server/authorization.h"

#include <string.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"
#include "common/grpc/methods.h"
#include "common/tls/identity.h"

#define ROLE(name) (1U << (unsigned)RW_ROLE_##name)
#define READERS (ROLE(WORKER) | ROLE(CLIENT) | ROLE(OBSERVER) | ROLE(ADMIN))

static const struct {
  const char *path;
  unsigned roles;
} methods[RW_METHODS] = {
    [RW_METHOD_SEND] = {RW_PATH_SEND, ROLE(WORKER) | ROLE(CLIENT)},
    [RW_METHOD_INVOKE] = {RW_PATH_INVOKE, ROLE(WORKER) | ROLE(CLIENT)},
    [RW_METHOD_EXCHANGE] = {RW_PATH_EXCHANGE, ROLE(WORKER) | ROLE(CLIENT)},
    [RW_METHOD_ATTEND] = {RW_PATH_ATTEND, ROLE(WORKER)},
    [RW_METHOD_GET_STATUS] = {RW_PATH_GET_STATUS, READERS},
    [RW_METHOD_LIST_JOBS] = {RW_PATH_LIST_JOBS, READERS},
    [RW_METHOD_REMOVE_JOB] = {RW_PATH_REMOVE_JOB, ROLE(ADMIN)},
    [RW_METHOD_EVICT] = {RW_PATH_EVICT, ROLE(WORKER) | ROLE(ADMIN)},
    [RW_METHOD_GET_STACK] = {RW_PATH_GET_STACK, ROLE(WORKER) | ROLE(OBSERVER)},
    [RW_METHOD_TRACE] = {RW_PATH_TRACE, ROLE(WORKER) | ROLE(OBSERVER)},
    [RW_METHOD_FOLLOW] = {RW_PATH_FOLLOW, ROLE(WORKER)},
    [RW_METHOD_RENEW] = {RW_PATH_RENEW, READERS},
    [RW_METHOD_HEALTH_CHECK] = {"/grpc.health.v1.Health/Check", READERS | ROLE(COORDINATOR)},
    [RW_METHOD_HEALTH_WATCH] = {"/grpc.health.v1.Health/Watch", READERS | ROLE(COORDINATOR)},
    [RW_METHOD_REFLECT] = {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", READERS},
    [RW_METHOD_REFLECT_ALPHA] = {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
                                 READERS},
};

rw_method rw_method_find(upb_StringView path) {
  rw_method method = RW_METHOD_SEND;
  while (method < RW_METHODS && !rw_view_equals(path, methods[method].path)) {
    method++;
  }
  return method;
}

const char *rw_method_path(rw_method method) { return methods[method].path; }

rw_status rw_access_check_scope(const rw_identity *caller, const char *tenant, const char *job,
                                rw_error *error) {
  static const char remedy[] = "check the address, RANKWIRE_JOB and the certificate";
  if (rw_identity_covers(caller, tenant, job)) {
    return RW_OK;
  }
  if (strcmp(caller->tenant, tenant) != 0) {
    return rw_fail(error, RW_PERMISSION_DENIED, "%s has no access to another tenant's job: %s",
                   rw_identity_describe(caller).text, remedy);
  }
  return rw_fail(error, RW_PERMISSION_DENIED, "%s has no access to job \"%s\": %s",
                 rw_identity_describe(caller).text, job, remedy);
}

rw_status rw_access_check_role(rw_method method, const rw_identity *caller, rw_error *error) {
  unsigned roles = methods[method].roles;
  if ((roles & (1U << (unsigned)caller->role)) != 0) {
    return RW_OK;
  }
  rw_fail(error, RW_PERMISSION_DENIED,
          "the %s role may not call %s: use a certificate of the role ", rw_role_name(caller->role),
          methods[method].path);
  for (; roles != 0; roles &= roles - 1) {
    rw_error_append(error, rw_role_name((rw_role)__builtin_ctz(roles)));
    static const char *const joints[] = {"", " or ", ", "};
    rw_error_append(error, joints[RW_MIN(__builtin_popcount(roles) - 1, 2)]);
  }
  return RW_PERMISSION_DENIED;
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
