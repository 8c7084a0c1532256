/* What the fuzz targets share. */
#pragma once

#include <grpc/byte_buffer.h>
#include <stdbool.h>
#include <stdint.h>

#include "common/base/error.h"
#include "common/base/memory.h"
#include "common/base/protobuf.h"

/* Each target defines this. It aborts if an invariant fails, and returns whether the parser took
 * the input. */
bool fuzz_one(upb_StringView input);

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
_Noreturn void fuzz_fail(const char *file, int line, const char *condition);

/* These take from the front of the input. Past its end they give 0, or fewer bytes. */
uint8_t fuzz_take_byte(upb_StringView *input);
upb_StringView fuzz_take(upb_StringView *input, size_t size);

/* In `input`, "~~" and a byte N stand for N times 512 bytes, so that a small input holds a large
 * payload. The result lasts until the next call. */
upb_StringView fuzz_expand(upb_StringView input);

/* A number below `bound`, from a sequence that depends only on `*state`. */
size_t fuzz_below(unsigned *state, size_t bound);

/* A terminated copy with no slack, so that the sanitizer sees an overrun. Free it. */
char *fuzz_string(upb_StringView bytes);

/* Appends a copy of `bytes` to a gRPC message, in slices whose sizes come from `*state`. */
void fuzz_append_slices(grpc_byte_buffer *message, upb_StringView bytes, unsigned *state);

bool fuzz_same(upb_StringView a, upb_StringView b);

/* Whether `text` is UTF-8 without control characters, judged without the product's code. */
bool fuzz_is_printable(const char *text);

/* Requires an error to have this code, and a message that is safe to print. */
void fuzz_require_error(const rw_error *error, rw_status code);
