/* Allocating small records, and a few macros that every file needs. */
#pragma once

#include <grpc/support/alloc.h>
#include <stddef.h>
#include <stdlib.h>

#include "common/base/list.h"

/* Zeroed memory for a record of fixed size, to be released with free(). Like gRPC, which it comes
 * from, it aborts if even that cannot be had. A size that a peer or a user chose goes to malloc,
 * and the result is checked. */
#define RW_NEW(type) ((type *)gpr_zalloc(sizeof(type)))

#define RW_CONTAINER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))
#define RW_UNUSED __attribute__((unused))
#define RW_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define RW_MIN(a, b) ((a) < (b) ? (a) : (b))
#define RW_MAX(a, b) ((a) > (b) ? (a) : (b))

#define RW_KIB ((size_t)1 << 10)
#define RW_MIB ((size_t)1 << 20)
#define RW_GIB ((size_t)1 << 30)
