/* upb messages and their strings. */
#ifndef RW_COMMON_BASE_MESSAGE_H
#define RW_COMMON_BASE_MESSAGE_H

#include <rankwire/buffer.h>
#include <stdbool.h>
#include <upb/base/string_view.h>
#include <upb/mem/arena.h>
#include <upb/mini_table/message.h>

/* The arguments of "%.*s". */
#define RW_VIEW(view) (int)(view).size, ((view).size == 0 ? "" : (view).data)

/* Encodes `message`, whose generated layout is `layout`. The buffer takes over `arena`. */
rw_buffer *rw_message_encode(const void *message, const upb_MiniTable *layout, upb_Arena *arena);

/* An arena that, like RW_NEW, aborts when memory runs out. Every message has a size limit. */
upb_Arena *rw_arena_create(void);

/* A buffer of one segment that lies in `arena`, and takes it over. */
rw_buffer *rw_buffer_from_arena(upb_StringView bytes, upb_Arena *arena);

upb_StringView rw_view(const char *text);
upb_StringView rw_view_copy(const char *text, upb_Arena *arena);
bool rw_view_equals(upb_StringView view, const char *text);

/* Copies as much as fits, always terminated. */
void rw_view_to_string(char *out, size_t capacity, upb_StringView view);

#endif
