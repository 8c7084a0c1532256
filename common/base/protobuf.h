/* upb messages and their strings. */
#pragma once

#include <rankwire/buffer.h>
#include <stdbool.h>
#include <upb/base/string_view.h>
#include <upb/mem/arena.h>
#include <upb/mini_table/message.h>

/* The arguments of "%.*s". */
#define RW_VIEW(view) (int)(view).size, ((view).size == 0 ? "" : (view).data)

/* An arena that, like RW_NEW, aborts when memory runs out. So where a peer or a user chooses a size
 * that may reach 1 MiB, use the functions with "try" in their names. */
upb_Arena *rw_arena_create(void);

/* NULL if memory ran out. */
RW_MUST_USE void *rw_arena_try_malloc(upb_Arena *arena, size_t size);

/* Encodes `message`, whose generated layout is `layout`, and takes over `arena`. NULL if that
 * fails, which rw_stream_send takes for an error. */
rw_buffer *rw_message_encode(const void *message, const upb_MiniTable *layout, upb_Arena *arena);
/* The same; but it also gives NULL if memory ran out, and with NULL the caller keeps `arena`. */
RW_MUST_USE rw_buffer *rw_message_try_encode(const void *message, const upb_MiniTable *layout,
                                             upb_Arena *arena);

/* Fills in a new `message`, whose strings then lie in `bytes`. RW_INVALID_ARGUMENT if they are
 * malformed, and RW_RESOURCE_EXHAUSTED if memory ran out. */
RW_MUST_USE rw_status rw_message_try_decode(upb_StringView bytes, void *message,
                                            const upb_MiniTable *layout, upb_Arena *arena);

/* A buffer of one segment that lies in `arena`, and takes it over; or NULL. */
rw_buffer *rw_buffer_from_arena(upb_StringView bytes, upb_Arena *arena);

upb_StringView rw_view(const char *text);
upb_StringView rw_view_copy(const char *text, upb_Arena *arena);
bool rw_view_equals(upb_StringView view, const char *text);

/* Copies as much as fits, always terminated. */
void rw_view_to_string(char *out, size_t capacity, upb_StringView view);
