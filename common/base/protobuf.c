/* upb's arenas, encoder and decoder, with our handling of a lack of memory. */
#include "common/base/protobuf.h"

#include <string.h>
#include <upb/wire/decode.h>
#include <upb/wire/encode.h>

#include "common/base/block_cache.h"
#include "common/base/memory.h"

/* While it is set, this thread's arenas fail rather than abort for want of a large block. */
static _Thread_local bool may_fail;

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
  if (block == NULL && size >= RW_MIB && may_fail) {
    return NULL;
  }
  char *start = block != NULL ? block : gpr_malloc(HEADER + size);
  *start = (char)(block != NULL);
  return start + HEADER;
}

upb_Arena *rw_arena_create(void) {
  static upb_alloc allocator = {allocate};
  return upb_Arena_Init(NULL, 0, &allocator);
}

void *rw_arena_try_malloc(upb_Arena *arena, size_t size) {
  may_fail = true;
  void *memory = upb_Arena_Malloc(arena, size);
  may_fail = false;
  return memory;
}

static void free_arena(void *arena) { upb_Arena_Free(arena); }

rw_buffer *rw_buffer_from_arena(upb_StringView bytes, upb_Arena *arena) {
  return rw_buffer_wrap(&(rw_bytes){bytes.data, bytes.size}, 1, free_arena, arena);
}

static rw_buffer *encode(const void *message, const upb_MiniTable *layout, upb_Arena *arena) {
  char *data = NULL;
  size_t size = 0;
  return upb_Encode(message, layout, 0, arena, &data, &size) == kUpb_EncodeStatus_Ok
             ? rw_buffer_from_arena((upb_StringView){data, size}, arena)
             : NULL;
}

rw_buffer *rw_message_encode(const void *message, const upb_MiniTable *layout, upb_Arena *arena) {
  rw_buffer *encoded = encode(message, layout, arena);
  if (encoded == NULL) {
    upb_Arena_Free(arena);
  }
  return encoded;
}

rw_buffer *rw_message_try_encode(const void *message, const upb_MiniTable *layout,
                                 upb_Arena *arena) {
  may_fail = true;
  rw_buffer *encoded = encode(message, layout, arena);
  may_fail = false;
  return encoded;
}

rw_status rw_message_try_decode(upb_StringView bytes, void *message, const upb_MiniTable *layout,
                                upb_Arena *arena) {
  may_fail = true;
  upb_DecodeStatus status = upb_Decode(bytes.data, bytes.size, message, layout, NULL,
                                       kUpb_DecodeOption_AliasString, arena);
  may_fail = false;
  if (status == kUpb_DecodeStatus_Ok) {
    return RW_OK;
  }
  return status == kUpb_DecodeStatus_OutOfMemory ? RW_RESOURCE_EXHAUSTED : RW_INVALID_ARGUMENT;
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
