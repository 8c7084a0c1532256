/* Finds the real NCCL for a test. */
#include "tests/gpu/rings/real_nccl.h"

#include <stdlib.h>
#include <unistd.h>

const char *gpu_prefix(void) {
  const char *prefixes = getenv("RANKWIRE_GPU_DEPS");
  cr_assert_not_null(prefixes, "run this through ./dev, which sets RANKWIRE_GPU_DEPS");
  return text("%.*s", (int)strcspn(prefixes, ":"), prefixes);
}

void use_real_nccl(void) {
  const char *library = text("%s/lib/libnccl.so.2", gpu_prefix());
  cr_assert_eq(access(library, R_OK), 0, "there is no %s", library);
  /* A link, so that the prefix's other libraries do not replace the build's. */
  cr_assert_eq(symlink(library, "libnccl.so.2"), 0);
  setenv("LD_LIBRARY_PATH", getenv("HOME"), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  worker_use_binary("tests/gpu/rings/id_worker");
}
