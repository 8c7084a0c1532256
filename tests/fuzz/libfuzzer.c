/* libFuzzer's entry point, which calls the target's fuzz_one. */
#include "tests/fuzz/support.h"

// NOLINTBEGIN(readability-identifier-naming,misc-use-internal-linkage): libFuzzer's name.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  (void)fuzz_one((upb_StringView){(const char *)data, size});
  return 0;
}
// NOLINTEND(readability-identifier-naming,misc-use-internal-linkage)
