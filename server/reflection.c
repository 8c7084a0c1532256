/* Looks up files, symbols and services for gRPC's server reflection. */
#include "server/reflection.h"

#include <google/protobuf/descriptor.upb.h>
#include <pthread.h>
#include <string.h>
#include <upb/reflection/def.h>

#include "proto/standard/reflection.upb.h"

#define REFLECTION(name) grpc_reflection_v1_##name
#define REQUEST(name) grpc_reflection_v1_ServerReflectionRequest_##name
#define RESPONSE(name) grpc_reflection_v1_ServerReflectionResponse_##name

typedef grpc_reflection_v1_ServerReflectionRequest reflection_request;
typedef grpc_reflection_v1_ServerReflectionResponse reflection_response;

/* From //proto:descriptors. */
extern const unsigned char rw_descriptor_set[];
extern const size_t rw_descriptor_set_size;

/* Made for the first caller, and then read-only for the life of the process. */
static struct {
  upb_Arena *arena;
  upb_DefPool *pool;
  const google_protobuf_FileDescriptorProto *const *files; /* each after those that it imports */
  const upb_FileDef **definitions;
  size_t count;
} known;

static void load_descriptors(void) {
  known.arena = rw_arena_create();
  known.pool = upb_DefPool_New();
  known.files = google_protobuf_FileDescriptorSet_file(
      google_protobuf_FileDescriptorSet_parse((const char *)rw_descriptor_set,
                                              rw_descriptor_set_size, known.arena),
      &known.count);
  known.definitions =
      (const upb_FileDef **)upb_Arena_Malloc(known.arena, known.count * sizeof(upb_FileDef *));
  for (size_t i = 0; i < known.count; i++) {
    upb_Status status;
    upb_Status_Clear(&status);
    known.definitions[i] = upb_DefPool_AddFile(known.pool, known.files[i], &status);
  }
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as our own files import each other.
static bool needs(const upb_FileDef *file, const upb_FileDef *other) {
  bool found = file == other;
  for (int i = 0; !found && i < upb_FileDef_DependencyCount(file); i++) {
    found = needs(upb_FileDef_Dependency(file, i), other);
  }
  return found;
}

static void set_error(reflection_response *response, rw_status code, const char *message,
                      upb_Arena *arena) {
  REFLECTION(ErrorResponse) *error = RESPONSE(mutable_error_response)(response, arena);
  REFLECTION(ErrorResponse_set_error_code)(error, (int32_t)code);
  REFLECTION(ErrorResponse_set_error_message)(error, rw_view(message));
}

static void set_files(reflection_response *response, const upb_FileDef *file, upb_Arena *arena) {
  if (file == NULL) {
    set_error(response, RW_NOT_FOUND, "there is no such file or symbol: give its full name", arena);
    return;
  }
  REFLECTION(FileDescriptorResponse) *files =
      RESPONSE(mutable_file_descriptor_response)(response, arena);
  /* Backwards, since clients take the first for the one that they asked for. */
  for (size_t i = known.count; i-- > 0;) {
    if (needs(file, known.definitions[i])) {
      upb_StringView bytes;
      bytes.data =
          google_protobuf_FileDescriptorProto_serialize(known.files[i], arena, &bytes.size);
      REFLECTION(FileDescriptorResponse_add_file_descriptor_proto)(files, bytes, arena);
    }
  }
}

static const upb_FileDef *file_named(upb_StringView name) {
  return name.size == 0 ? NULL
                        : upb_DefPool_FindFileByNameWithSize(known.pool, name.data, name.size);
}

/* upb's search for a symbol misses methods. */
static const upb_FileDef *file_with_method(const char *name) {
  const char *dot = strrchr(name, '.');
  const upb_ServiceDef *service =
      dot == NULL ? NULL
                  : upb_DefPool_FindServiceByNameWithSize(known.pool, name, (size_t)(dot - name));
  bool found = service != NULL && upb_ServiceDef_FindMethodByName(service, dot + 1) != NULL;
  return found ? upb_ServiceDef_File(service) : NULL;
}

static const upb_FileDef *file_with_symbol(upb_StringView symbol) {
  char name[256];
  rw_view_to_string(name, sizeof name, symbol);
  if (strlen(name) != symbol.size) {
    return NULL;
  }
  const upb_FileDef *file = upb_DefPool_FindFileContainingSymbol(known.pool, name);
  return file != NULL ? file : file_with_method(name);
}

static void set_services(reflection_response *response, const rw_service_names *services,
                         upb_Arena *arena) {
  REFLECTION(ListServiceResponse) *list = RESPONSE(mutable_list_services_response)(response, arena);
  for (size_t i = 0; i < services->count; i++) {
    REFLECTION(ServiceResponse) *entry = REFLECTION(ListServiceResponse_add_service)(list, arena);
    REFLECTION(ServiceResponse_set_name)(entry, services->names[i]);
  }
}

static void respond(const reflection_request *request, const rw_service_names *services,
                    reflection_response *response, upb_Arena *arena) {
  if (REQUEST(has_list_services)(request)) {
    set_services(response, services, arena);
  } else if (REQUEST(has_file_by_filename)(request)) {
    set_files(response, file_named(REQUEST(file_by_filename)(request)), arena);
  } else if (REQUEST(has_file_containing_symbol)(request)) {
    set_files(response, file_with_symbol(REQUEST(file_containing_symbol)(request)), arena);
  } else if (REQUEST(has_file_containing_extension)(request) ||
             REQUEST(has_all_extension_numbers_of_type)(request)) {
    set_error(response, RW_NOT_FOUND, "no message here has extensions", arena);
  } else {
    set_error(response, RW_INVALID_ARGUMENT, "the request asks for nothing", arena);
  }
}

rw_buffer *rw_reflection_answer(upb_StringView request, const rw_service_names *services) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_descriptors);
  upb_Arena *arena = rw_arena_create();
  reflection_request *parsed = REQUEST(parse)(request.data, request.size, arena);
  if (parsed == NULL) {
    upb_Arena_Free(arena);
    return NULL;
  }
  reflection_response *response = RESPONSE(new)(arena);
  RESPONSE(set_valid_host)(response, REQUEST(host)(parsed));
  RESPONSE(set_original_request)(response, parsed);
  respond(parsed, services, response, arena);
  return rw_message_encode(response, &grpc__reflection__v1__ServerReflectionResponse_msg_init,
                           arena);
}
