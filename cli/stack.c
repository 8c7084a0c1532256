#include "cli/cli.h"

int rw_cli_stack(int argc, char **argv) { rw_cli_usage(argv[argc - argc], "not written yet"); }
