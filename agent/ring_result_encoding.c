/* Encodes and decodes the result of a ring's set-up. */
#include "agent/ring_root.h"
#include "common/base/error.h"
#include "common/base/protobuf.h"
#include "common/membership/proto_conversions.h"

rw_buffer *rw_ring_result_of_ids(const rw_buffer *ids) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_Response *response = rankwire_v1_Response_new(arena);
  for (size_t i = 0; i < rw_buffer_count(ids); i++) {
    rw_bytes id = rw_buffer_segment(ids, i);
    rankwire_v1_Response_add_values(response, (upb_StringView){id.data, id.size}, arena);
  }
  return rw_message_encode(response, &rankwire__v1__Response_msg_init, arena);
}

rw_buffer *rw_ring_result_of_failure(const rw_error *failure, bool withdrawn) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_Response *response = rankwire_v1_Response_new(arena);
  rankwire_v1_Response_set_flag(response, withdrawn);
  rw_error_to_wire(failure, rankwire_v1_Response_mutable_failure(response, arena), arena);
  return rw_message_encode(response, &rankwire__v1__Response_msg_init, arena);
}

rw_status rw_ring_result_read(const rw_buffer *result, rw_buffer **ids, bool *withdrawn,
                              rw_error *error) {
  upb_Arena *arena = rw_arena_create();
  rw_bytes bytes = rw_buffer_segment(result, 0);
  const rankwire_v1_Response *response = rankwire_v1_Response_parse_ex(
      bytes.data, bytes.size, NULL, kUpb_DecodeOption_AliasString, arena);
  rw_status status = RW_OK;
  if (response == NULL) {
    status = rw_fail(error, RW_INTERNAL, "the root's answer is no rankwire.v1.Response");
  } else if (rankwire_v1_Response_has_failure(response)) {
    if (withdrawn != NULL) {
      *withdrawn = rankwire_v1_Response_flag(response);
    }
    status = rw_error_from_wire(rankwire_v1_Response_failure(response), error);
  } else {
    status = rw_values_from_wire(response, ids, error);
  }
  upb_Arena_Free(arena);
  return status;
}
