/* The exit statuses of the `rankwire` command. */
#ifndef RW_COMMON_BASE_EXIT_STATUS_H
#define RW_COMMON_BASE_EXIT_STATUS_H

enum { RW_EXIT_DONE = 0, RW_EXIT_FAILED = 1, RW_EXIT_USAGE = 2 };

#endif
