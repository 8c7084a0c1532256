/* Helpers with which the fuzz targets split their input and check text. */
#include "tests/fuzz/support.h"

#include <grpc/slice_buffer.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void fuzz_fail(const char *file, int line, const char *condition) {
  (void)fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
  abort();
}

upb_StringView fuzz_take(upb_StringView *input, size_t size) {
  upb_StringView taken = {input->data, RW_MIN(size, input->size)};
  *input = (upb_StringView){input->data + taken.size, input->size - taken.size};
  return taken;
}

uint8_t fuzz_take_byte(upb_StringView *input) {
  return input->size == 0 ? 0 : (uint8_t)fuzz_take(input, 1).data[0];
}

upb_StringView fuzz_expand(upb_StringView input) {
  static char stream[300 * 1024];
  static char filler[UINT8_MAX * 512];
  for (size_t i = filler[1] == 0 ? 0 : sizeof filler; i < sizeof filler; i++) {
    filler[i] = (char)(i % 251);
  }
  size_t size = 0;
  while (input.size > 0) {
    const char *mark = memmem(input.data, input.size, "~~", 2);
    upb_StringView piece =
        fuzz_take(&input, mark == NULL ? input.size : (size_t)(mark - input.data));
    if (piece.size == 0) {
      (void)fuzz_take(&input, 2);
      piece = (upb_StringView){filler, (size_t)fuzz_take_byte(&input) * 512};
    }
    size_t step = RW_MIN(piece.size, sizeof stream - size);
    memcpy(stream + size, piece.data, step);
    size += step;
  }
  return (upb_StringView){stream, size};
}

size_t fuzz_below(unsigned *state, size_t bound) { return (size_t)rand_r(state) % bound; }

char *fuzz_string(upb_StringView bytes) { return strndup(bytes.data, bytes.size); }

void fuzz_append_slices(grpc_byte_buffer *message, upb_StringView bytes, unsigned *state) {
  while (bytes.size > 0) {
    size_t most = fuzz_below(state, 2) == 0 ? 3 : bytes.size + 1;
    upb_StringView piece = fuzz_take(&bytes, fuzz_below(state, most));
    /* The plain grpc_slice_buffer_add would join small slices. */
    grpc_slice_buffer_add_indexed(&message->data.raw.slice_buffer,
                                  grpc_slice_from_copied_buffer(piece.data, piece.size));
  }
}

bool fuzz_same(upb_StringView a, upb_StringView b) {
  return a.size == b.size && (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}

bool fuzz_is_printable(const char *text) {
  static const uint32_t lowest[] = {0x20, 0xa0, 0x800, 0x10000};
  for (const uint8_t *at = (const uint8_t *)text; *at != 0;) {
    uint32_t first = *at++;
    unsigned more = (unsigned)(first >= 0xc0) + (first >= 0xe0) + (first >= 0xf0);
    uint32_t point = more == 0 ? first : first & (0x7fU >> (more + 1));
    for (unsigned i = 0; i < more; i++, at++) {
      if ((*at & 0xc0U) != 0x80) {
        return false;
      }
      point = (point << 6U) | (*at & 0x3fU);
    }
    if (first >= 0xf8 || point < lowest[more] || point > (more == 0 ? 0x7e : 0x10ffff) ||
        (point >= 0xd800 && point <= 0xdfff)) {
      return false;
    }
  }
  return true;
}

void fuzz_require_error(const rw_error *error, rw_status code) {
  REQUIRE(error->code == code);
  REQUIRE(error->message[0] != '\0' && fuzz_is_printable(error->message));
}
