/* Encodes and decodes the launchers' messages. */
#include "launcher/encoding.h"

#include "common/base/memory.h"

rw_buffer *rw_launcher_encode(const rw_link_header *header, const rw_launcher_message *message) {
  upb_Arena *arena = rw_arena_create();
  rankwire_v1_LauncherMessage *wire = rankwire_v1_LauncherMessage_new(arena);
  rankwire_v1_LauncherMessage_set_link(wire, header->link);
  rankwire_v1_LauncherMessage_set_established(wire, header->established);
  rankwire_v1_LauncherMessage_set_sequence(wire, header->sequence);
  rankwire_v1_LauncherMessage_set_received(wire, header->received);
  rankwire_v1_LauncherMessage_set_port(wire, header->address.port);
  rankwire_v1_LauncherMessage_set_ip(wire, rw_view(header->address.ip));
  rankwire_v1_LauncherMessage_set_heartbeat_timeout(wire, rw_seconds(header->timeouts.heartbeat));
  rankwire_v1_LauncherMessage_set_outage_timeout(wire, rw_seconds(header->timeouts.outage));
  rankwire_v1_LauncherMessage_set_kind(wire, (int32_t)message->kind);
  rankwire_v1_LauncherMessage_set_version(wire, rw_view(RW_VERSION));
  rankwire_v1_LauncherMessage_set_features(wire, RW_FEATURES);
  rankwire_v1_LauncherMessage_set_rank(wire, message->rank);
  rankwire_v1_LauncherMessage_set_exit_status(wire, message->exit_status);
  rankwire_v1_LauncherMessage_set_signal(wire, message->signal);
  rankwire_v1_LauncherMessage_set_restart_count(wire, message->restart_count);
  rankwire_v1_LauncherMessage_set_master_port(wire, message->master_port);
  rankwire_v1_LauncherMessage_set_master_host(wire, rw_view(message->master_host));
  rankwire_v1_LauncherMessage_set_with_excerpt(wire, message->with_excerpt);
  if (message->kind == RW_REPORT_HELLO) {
    rankwire_v1_LaunchPlan *plan = rankwire_v1_LauncherMessage_mutable_plan(wire, arena);
    rankwire_v1_LaunchPlan_set_job(plan, rw_view(message->text));
    rankwire_v1_LaunchPlan_set_node_rank(plan, message->plan.node_rank);
    rankwire_v1_LaunchPlan_set_nodes(plan, message->plan.nodes);
    rankwire_v1_LaunchPlan_set_workers(plan, message->plan.workers);
    rankwire_v1_LaunchPlan_set_max_restarts(plan, message->plan.max_restarts);
    rankwire_v1_LaunchPlan_set_elastic(plan, message->plan.elastic);
    rankwire_v1_LaunchPlan_set_any_rank(plan, message->plan.any_rank);
    rankwire_v1_LaunchPlan_set_outer_launch(plan, rw_view(message->plan.outer_launch));
  } else {
    rankwire_v1_LauncherMessage_set_text(wire, rw_view(message->text));
  }
  return rw_message_encode(wire, &rankwire__v1__LauncherMessage_msg_init, arena);
}

static rw_launcher_message from_wire(const rankwire_v1_LauncherMessage *wire) {
  rw_launcher_message message = {
      .kind = (rw_launcher_message_kind)rankwire_v1_LauncherMessage_kind(wire),
      .rank = rankwire_v1_LauncherMessage_rank(wire),
      .exit_status = rankwire_v1_LauncherMessage_exit_status(wire),
      .signal = rankwire_v1_LauncherMessage_signal(wire),
      .restart_count = rankwire_v1_LauncherMessage_restart_count(wire),
      .with_excerpt = rankwire_v1_LauncherMessage_with_excerpt(wire),
      .version = rw_version_read(rankwire_v1_LauncherMessage_version(wire)),
      .features = rankwire_v1_LauncherMessage_features(wire),
      .master_port = (uint16_t)rankwire_v1_LauncherMessage_master_port(wire)};
  upb_StringView text = rankwire_v1_LauncherMessage_text(wire);
  const rankwire_v1_LaunchPlan *plan = rankwire_v1_LauncherMessage_plan(wire);
  if (plan != NULL) {
    text = rankwire_v1_LaunchPlan_job(plan);
    message.plan = (rw_plan){.node_rank = rankwire_v1_LaunchPlan_node_rank(plan),
                             .nodes = rankwire_v1_LaunchPlan_nodes(plan),
                             .workers = rankwire_v1_LaunchPlan_workers(plan),
                             .max_restarts = rankwire_v1_LaunchPlan_max_restarts(plan),
                             .elastic = rankwire_v1_LaunchPlan_elastic(plan),
                             .any_rank = rankwire_v1_LaunchPlan_any_rank(plan)};
    rw_view_to_string(message.plan.outer_launch, sizeof message.plan.outer_launch,
                      rankwire_v1_LaunchPlan_outer_launch(plan));
  }
  rw_view_to_string(message.text, sizeof message.text, text);
  rw_view_to_string(message.master_host, sizeof message.master_host,
                    rankwire_v1_LauncherMessage_master_host(wire));
  return message;
}

/* Bounded, so that sums of times cannot overflow. */
static rw_time timeout_from_wire(double seconds) { return RW_MIN(rw_span(seconds), RW_NEVER / 8); }

bool rw_launcher_decode(upb_StringView bytes, upb_Arena *arena, rw_link_header *header,
                        rw_launcher_message *message) {
  const rankwire_v1_LauncherMessage *wire =
      rankwire_v1_LauncherMessage_parse(bytes.data, bytes.size, arena);
  if (wire == NULL) {
    return false;
  }
  *header = (rw_link_header){
      .link = rankwire_v1_LauncherMessage_link(wire),
      .established = rankwire_v1_LauncherMessage_established(wire),
      .sequence = rankwire_v1_LauncherMessage_sequence(wire),
      .received = rankwire_v1_LauncherMessage_received(wire),
      .address.port = (uint16_t)rankwire_v1_LauncherMessage_port(wire),
      .timeouts = {timeout_from_wire(rankwire_v1_LauncherMessage_heartbeat_timeout(wire)),
                   timeout_from_wire(rankwire_v1_LauncherMessage_outage_timeout(wire))}};
  upb_StringView ip = rankwire_v1_LauncherMessage_ip(wire);
  (void)rw_address_from_ip(ip.data, ip.size, header->address.port, &header->address);
  *message = from_wire(wire);
  return true;
}
