#include "common/base/message.h"

#include <string.h>
#include <upb/wire/encode.h>

#include "common/base/block_cache.h"
#include "common/base/memory.h"

/* An arena only allocates and frees. Its large blocks are reused, as payloads' are. Each block is
 * preceded by a header that says where it came from. */
static void *allocate(upb_alloc *self, void *old, size_t old_size, size_t size, size_t *actual) {
  enum { HEADER = 16 };
  (void)self;
  (void)old_size;
  if (size == 0) {
    char *start = (char *)old - HEADER;
    (*start ? rw_block_give : free)(start);
    return NULL;
  }
  if (actual != NULL) {
    *actual = size;
  }
  char *block = size >= RW_MIB ? rw_block_take(HEADER + size) : NULL;
  char *start = block != NULL ? block : gpr_malloc(HEADER + size);
  *start = (char)(block != NULL);
  return start + HEADER;
}

upb_Arena *rw_arena_create(void) {
  static upb_alloc allocator = {allocate};
  return upb_Arena_Init(NULL, 0, &allocator);
}

static void free_arena(void *arena) { upb_Arena_Free(arena); }

rw_buffer *rw_buffer_from_arena(upb_StringView bytes, upb_Arena *arena) {
  return rw_buffer_wrap(&(rw_bytes){bytes.data, bytes.size}, 1, free_arena, arena);
}

rw_buffer *rw_message_encode(const void *message, const upb_MiniTable *layout, upb_Arena *arena) {
  char *data = NULL;
  size_t size = 0;
  /* It fails only for want of memory or past 2 GiB, and then gives no bytes. */
  upb_EncodeStatus status = upb_Encode(message, layout, 0, arena, &data, &size);
  return rw_buffer_from_arena((upb_StringView){data, status == kUpb_EncodeStatus_Ok ? size : 0},
                              arena);
}

upb_StringView rw_view(const char *text) { return upb_StringView_FromString(text); }

upb_StringView rw_view_copy(const char *text, upb_Arena *arena) {
  size_t size = strlen(text);
  return (upb_StringView){memcpy(upb_Arena_Malloc(arena, size + 1), text, size + 1), size};
}

bool rw_view_equals(upb_StringView view, const char *text) {
  return upb_StringView_IsEqual(view, rw_view(text));
}

void rw_view_to_string(char *out, size_t capacity, upb_StringView view) {
  size_t size = RW_MIN(view.size, capacity - 1);
  if (size > 0) {
    memcpy(out, view.data, size);
  }
  out[size] = '\0';
}
