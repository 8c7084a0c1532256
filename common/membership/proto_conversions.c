/* Converts workers, errors and values to and from the coordinator's messages. */
#include "common/membership/proto_conversions.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "common/base/buffer.h"
#include "common/base/error.h"
#include "common/base/protobuf.h"
#include "common/base/text.h"

rw_shard_name rw_name_shard(const char *snapshot, rw_rank rank) {
  rw_shard_name name;
  (void)snprintf(name.text, sizeof name.text, RW_SHARD_PREFIX "%016" PRIx64 ".%d",
                 rw_text_digest(0xcbf29ce484222325U, snapshot), rank);
  return name;
}

rw_status rw_value_check_size(uint64_t size, uint64_t max_value, rw_error *error) {
  if (size > max_value) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED,
                   "%" PRIu64 " bytes are past the limit of %" PRIu64
                   " for a value: send less, or raise max_value here and in the coordinator",
                   size, max_value);
  }
  return RW_OK;
}

void rw_worker_to_wire(const rw_worker_row *row, rankwire_v1_Worker *message, upb_Arena *arena) {
  rankwire_v1_Worker_set_name(message, rw_view_copy(row->info.name, arena));
  rankwire_v1_Worker_set_rank(message, row->info.rank);
  rankwire_v1_Worker_set_ip(message, rw_view_copy(row->info.ip, arena));
  rankwire_v1_Worker_set_port(message, row->info.port);
  rankwire_v1_Worker_set_state(message, (int32_t)row->info.state);
  rankwire_v1_Worker_set_incarnation(message, row->incarnation);
  rankwire_v1_Worker_set_cause(message, rw_view_copy(row->cause, arena));
  if (row->group[0] != '\0') {
    rankwire_v1_Worker_set_group(message, rw_view_copy(row->group, arena));
    rankwire_v1_Worker_set_group_rank(message, row->group_rank);
    rankwire_v1_Worker_set_inherited(message, row->inherited);
  }
}

rw_status rw_worker_from_wire(const rankwire_v1_Worker *message, rw_worker_row *row,
                              rw_error *error) {
  upb_StringView name = rankwire_v1_Worker_name(message);
  upb_StringView ip = rankwire_v1_Worker_ip(message);
  uint32_t port = rankwire_v1_Worker_port(message);
  int32_t state = rankwire_v1_Worker_state(message);
  RW_TRY(rw_name_check("worker", name.data, name.size, error));
  rw_address address;
  if (port == 0 || port > UINT16_MAX ||
      !rw_address_from_ip(ip.data, ip.size, (uint16_t)port, &address)) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "worker \"%.*s\" has a malformed address",
                   RW_VIEW(name));
  }
  if (state < RW_UNINITED || state > RW_LOST) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "worker \"%.*s\" has the unknown state %d",
                   RW_VIEW(name), state);
  }
  upb_StringView group = rankwire_v1_Worker_group(message);
  if (group.size > 0) {
    RW_TRY(rw_group_name_check(group.data, group.size, error));
  }
  rw_view_to_string(row->group, sizeof row->group, group);
  row->group_rank =
      RW_MAX(RW_MIN(rankwire_v1_Worker_group_rank(message), RW_MAX_WORLD), RW_NO_RANK);
  row->inherited = group.size > 0 && rankwire_v1_Worker_inherited(message);
  rw_view_to_string(row->info.name, sizeof row->info.name, name);
  memcpy(row->info.ip, address.ip, sizeof row->info.ip);
  row->info.port = address.port;
  row->info.rank = rankwire_v1_Worker_rank(message);
  row->info.state = (rw_worker_state)state;
  row->incarnation = rankwire_v1_Worker_incarnation(message);
  rw_view_to_string(row->cause, sizeof row->cause, rankwire_v1_Worker_cause(message));
  return RW_OK;
}

void rw_error_to_wire(const rw_error *error, rankwire_v1_Failure *message, upb_Arena *arena) {
  rankwire_v1_Failure_set_code(message, error->code);
  rankwire_v1_Failure_set_message(message, rw_view_copy(error->message, arena));
  for (uint32_t i = 0; i < error->rank_count; i++) {
    rankwire_v1_Failure_add_ranks(message, error->ranks[i], arena);
  }
}

rw_status rw_error_from_wire(const rankwire_v1_Failure *message, rw_error *error) {
  rw_status code = rw_status_from_number(rankwire_v1_Failure_code(message));
  code = rw_fail(error, code == RW_OK ? RW_UNKNOWN : code, "%.*s",
                 RW_VIEW(rankwire_v1_Failure_message(message)));
  size_t count = 0;
  const int32_t *ranks = rankwire_v1_Failure_ranks(message, &count);
  for (size_t i = 0; i < count; i++) {
    rw_error_blame(error, ranks[i]);
  }
  return code;
}

rw_status rw_values_from_wire(const rankwire_v1_Response *response, rw_buffer **values,
                              rw_error *error) {
  if (values == NULL) {
    return RW_OK;
  }
  size_t count = 0;
  const upb_StringView *views = rankwire_v1_Response_values(response, &count);
  rw_bytes *segments = gpr_zalloc((count + 1) * sizeof *segments);
  for (size_t i = 0; i < count; i++) {
    segments[i] = (rw_bytes){views[i].data, views[i].size};
  }
  rw_buffer *buffer = rw_buffer_copy_segments(segments, count);
  free(segments);
  if (buffer == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "out of memory for the values");
  }
  *values = buffer;
  return RW_OK;
}

/* Takes a field's tag of one byte, and the varint after it. */
static bool take_number(upb_StringView *bytes, uint8_t tag, uint64_t *number) {
  *number = 0;
  for (size_t i = 1; i < bytes->size && i <= 10 && (uint8_t)bytes->data[0] == tag; i++) {
    uint64_t byte = (uint8_t)bytes->data[i];
    *number |= (byte & 0x7fU) << (7 * (i - 1));
    if (byte < 0x80) {
      *bytes = (upb_StringView){bytes->data + i + 1, bytes->size - i - 1};
      return true;
    }
  }
  return false;
}

uint64_t rw_request_id_from_start(upb_StringView start) {
  enum { REQUEST_TAG = (3 << 3) | 2, ID_TAG = 1 << 3 };
  uint64_t number = 0;
  return take_number(&start, REQUEST_TAG, &number) && take_number(&start, ID_TAG, &number) ? number
                                                                                           : 0;
}
