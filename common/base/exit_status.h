/* The exit statuses of the `rankwire` command. */
#pragma once

enum { RW_EXIT_DONE = 0, RW_EXIT_FAILED = 1, RW_EXIT_USAGE = 2 };
