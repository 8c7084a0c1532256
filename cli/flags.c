#include "cli/flags.h"

bool rw_flags_take(int flag, rw_options *options) {
  switch (flag) {
    case RW_FLAG_COORDINATOR:
      options->coordinator = optarg;
      return true;
    case RW_FLAG_JOB:
      options->job = optarg;
      return true;
    case RW_FLAG_CERTS:
      options->certs = optarg;
      return true;
    case RW_FLAG_INSECURE:
      options->insecure = true;
      return true;
    default:
      return false;
  }
}
