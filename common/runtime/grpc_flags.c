/* Sets gRPC's flags through Abseil. */
#include "common/runtime/grpc_flags.h"

#include <absl/base/options.h>
#include <stdbool.h>
#include <string.h>

#include "common/base/log.h"

/* Abseil has no C API, so two of its public functions are declared here by their linker names. A
 * name spells out the parameters, so one that has changed fails to link. */
#define QUOTED(word) #word
#define EXPANDED(word) QUOTED(word)
#define IN_ABSL(name) "_ZN4absl12" EXPANDED(ABSL_OPTION_INLINE_NAMESPACE_NAME) name
#define STRING_VIEW "St17basic_string_viewIcSt11char_traitsIcEE"

/* libstdc++'s std::string_view. */
typedef struct string_view {
  size_t size;
  const char *data;
} string_view;

/* absl::FindCommandLineFlag */
void *absl_find_flag(string_view name) __asm__(IN_ABSL("19FindCommandLineFlagE") STRING_VIEW);

/* absl::CommandLineFlag::ParseFrom, which writes to `error` only if it refuses the value. */
bool absl_parse_flag(void *flag, string_view value,
                     void *error) __asm__(IN_ABSL("15CommandLineFlag9ParseFromE") STRING_VIEW
                                          "PNSt7__cxx1112basic_stringIcS4_SaIcEEE");

static void set(const char *name, const char *value) {
  void *flag = absl_find_flag((string_view){strlen(name), name});
  if (flag == NULL || !absl_parse_flag(flag, (string_view){strlen(value), value}, NULL)) {
    rw_log(RW_LOG_WARNING, "this gRPC has no flag %s: use the version that Rankwire pins", name);
  }
}

void rw_grpc_flags_set(void) {
  /* The threads that poll the completion queue then do the I/O, with no hop through gRPC's own. */
  set("grpc_experiments", "-event_engine_client,-event_engine_listener");
  /* gRPC logs every failed handshake, which lets any port scanner flood the log. */
  set("grpc_verbosity", rw_log_enabled(RW_LOG_DEBUG) ? "INFO" : "NONE");
  /* Its fork handlers wait for calls to end, and ours last as long as the job. */
  set("grpc_enable_fork_support", "false");
  /* It aborts on a name that it does not know, such as an older release's. */
  set("grpc_poll_strategy", "epoll1");
}
