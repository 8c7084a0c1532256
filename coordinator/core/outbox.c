/* Encodes a job's messages, charges them to its quota, and sends them. */
#include <string.h>

#include "common/base/buffer.h"
#include "coordinator/core/unsaved_changes.h"

rw_draft rw_draft_begin(void) {
  upb_Arena *arena = rw_arena_create();
  return (rw_draft){arena, rankwire_v1_ToWorker_new(arena)};
}

static rw_buffer *encode(rw_draft draft) {
  return rw_message_encode(draft.message, &rankwire__v1__ToWorker_msg_init, draft.arena);
}

rw_buffer *rw_draft_encode(rw_job *job, rw_draft draft) {
  rw_buffer *message = encode(draft);
  /* For a large message, the arena also holds the smaller buffers that upb tried first. */
  size_t size = rw_buffer_size(message);
  size = size > RW_MESSAGE_FOOTPRINT ? upb_Arena_SpaceAllocated(draft.arena, NULL) : size;
  rw_buffer *held = rw_usage_hold(job->config.usage, message, size);
  rw_buffer_unref(message);
  return held;
}

rw_buffer *rw_job_encode_refusal(const rw_error *reason, bool removal) {
  rw_draft draft = rw_draft_begin();
  rw_error_to_wire(reason,
                   removal ? rankwire_v1_ToWorker_mutable_removal(draft.message, draft.arena)
                           : rankwire_v1_ToWorker_mutable_refusal(draft.message, draft.arena),
                   draft.arena);
  return encode(draft);
}

void rw_job_send(rw_job *job, rw_job_stream *stream, rw_buffer *message) {
  rw_buffer *held = rw_usage_hold(job->config.usage, message, 0);
  job->output.send(job->output.context, stream, held);
  rw_buffer_unref(held);
}

/* A message that many share is charged once, and its place in each queue besides. */
static void deliver(rw_job *job, rw_member *member, rw_member_session *session,
                    rw_buffer *message) {
  rw_buffer *held = rw_usage_hold(job->config.usage, message, 0);
  const rw_kept_message *kept = rw_session_keep(&session->base, held);
  if (session->base.sent == session->saved_sent + 1) {
    session->first_unsaved = kept;
  }
  rw_member_mark_changed(job, member);
  if (session->stream != NULL) {
    job->output.send(job->output.context, session->stream, held);
  }
  rw_buffer_unref(held);
}

void rw_draft_send_main(rw_job *job, rw_member *member, rw_draft draft) {
  rw_buffer *message = rw_draft_encode(job, draft);
  deliver(job, member, &member->main, message);
  rw_buffer_unref(message);
}

/* Takes over `message`. A large one goes on the bulk stream, where it delays no heartbeat. */
static void route(rw_job *job, rw_member *member, rw_buffer *message) {
  bool large = rw_buffer_size(message) > RW_MAX_MAIN_MESSAGE;
  if (member->row.info.state != RW_LOST) {
    deliver(job, member, large ? &member->bulk : &member->main, message);
    if (large && !member->bulk_invited) {
      rw_draft draft = rw_draft_begin();
      rankwire_v1_ToWorker_mutable_open_bulk(draft.message, draft.arena);
      rw_draft_send_main(job, member, draft);
      member->bulk_invited = true;
    }
  }
  rw_buffer_unref(message);
}

void rw_draft_send_once(rw_job *job, rw_job_stream *stream, rw_draft draft, rw_send_fn *send) {
  rw_buffer *message = rw_draft_encode(job, draft);
  send(job->output.context, stream, message);
  rw_buffer_unref(message);
}

void rw_draft_send(rw_job *job, rw_member *member, rw_draft draft) {
  rw_journal_answer(job, member,
                    rankwire_v1_Response_id(rankwire_v1_ToWorker_response(draft.message)));
  route(job, member, rw_draft_encode(job, draft));
}

void rw_draft_send_to_group(rw_job *job, const rw_group *group, rw_draft draft) {
  rw_buffer *message = rw_draft_encode(job, draft);
  for (int32_t slot = 0; slot < job->slot_count; slot++) {
    rw_member *member = job->slots[slot];
    if (rw_group_has(group, member) && rw_worker_is_live(member->row.info.state)) {
      deliver(job, member, &member->main, message);
    }
  }
  rw_buffer_unref(message);
}

rw_draft rw_draft_response(uint64_t id, rankwire_v1_Response **response) {
  rw_draft draft = rw_draft_begin();
  *response = rankwire_v1_ToWorker_mutable_response(draft.message, draft.arena);
  rankwire_v1_Response_set_id(*response, id);
  return draft;
}

void rw_member_respond(rw_job *job, rw_member *member, uint64_t id, const rw_error *failure) {
  rankwire_v1_Response *response = NULL;
  rw_draft draft = rw_draft_response(id, &response);
  if (failure != NULL) {
    rw_error_to_wire(failure, rankwire_v1_Response_mutable_failure(response, draft.arena),
                     draft.arena);
  }
  rw_draft_send(job, member, draft);
}

/* Writes a field's tag and length. Returns the bytes that they take. */
static size_t put_field(uint8_t *out, unsigned number, size_t length) {
  out[0] = (uint8_t)((number << 3U) | 2U);
  size_t size = 1;
  for (; length >= 0x80; length >>= 7U) {
    out[size++] = (uint8_t)(length | 0x80U);
  }
  out[size++] = (uint8_t)length;
  return size;
}

/* Encodes by hand: upb would copy the values each time that it doubles its buffer. */
rw_buffer *rw_job_encode_values(rw_job *job, const rw_bytes *values, size_t count) {
  enum { RESPONSE_FIELD = 6, VALUES_FIELD = 4 };
  uint8_t scratch[16];
  size_t body = 0;
  for (size_t i = 0; i < count; i++) {
    body += put_field(scratch, VALUES_FIELD, values[i].size) + values[i].size;
  }
  size_t size = put_field(scratch, RESPONSE_FIELD, body) + body;
  rw_buffer *message = rw_buffer_allocate(&size, 1);
  if (message == NULL) {
    return NULL;
  }
  uint8_t *out = rw_buffer_writable(message, 0);
  out += put_field(out, RESPONSE_FIELD, body);
  for (size_t i = 0; i < count; i++) {
    out =
        mempcpy(out + put_field(out, VALUES_FIELD, values[i].size), values[i].data, values[i].size);
  }
  rw_buffer *held = rw_usage_hold(job->config.usage, message, size);
  rw_buffer_unref(message);
  return held;
}

/* Protobuf reads two messages, one after the other, as one with the fields of both. */
void rw_member_respond_shared(rw_job *job, rw_member *member, uint64_t id, rw_buffer *shared) {
  rankwire_v1_Response *response = NULL;
  rw_buffer *own = encode(rw_draft_response(id, &response));
  rw_journal_answer(job, member, id);
  route(job, member, rw_buffer_pair(shared, own));
  rw_buffer_unref(own);
}

void rw_job_describe_pace(const rw_job *job, rankwire_v1_Pace *pace) {
  rankwire_v1_Pace_set_heartbeat_timeout(pace, rw_seconds(job->heartbeat_timeout));
  rankwire_v1_Pace_set_outage_timeout(pace, rw_seconds(rw_job_limits(job).outage_timeout));
  rankwire_v1_Pace_set_heartbeat_spacing(pace, rw_seconds(rw_heartbeat_spacing(job->slot_count)));
}
