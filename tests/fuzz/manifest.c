/* The manifest of a snapshot, as a peer sends it. The input is a byte, which if it is odd makes the
 * coordinator's size of the value differ from the manifest's, and then a rankwire.v1.Manifest. */
#include "agent/snapshots/manifest.h"

#include "tests/fuzz/support.h"

enum { ID = 7 };

/* Each block follows the last in the image, and continues its segment or begins another. */
static void check_blocks(const rw_manifest *manifest) {
  uint64_t end = 0;
  uint64_t total = 0;
  for (size_t i = 0; i < manifest->block_count; i++) {
    const rw_block *block = &manifest->blocks[i];
    REQUIRE(block->offset >= end && block->size > 0 && block->size <= RW_BLOCK_SIZE);
    REQUIRE(block->segment < manifest->segment_count);
    const rw_segment_place *segment = &manifest->segments[block->segment];
    end = block->offset + block->size;
    total += block->size;
    REQUIRE(block->offset == segment->offset + ((i - segment->first_block) * RW_BLOCK_SIZE));
    REQUIRE(end <= segment->offset + segment->size && end <= manifest->extent);
    REQUIRE(rw_manifest_counterpart(manifest, block, manifest) == block);
  }
  REQUIRE(total == manifest->size);
}

static void check_segments(const rw_manifest *manifest, const uint64_t *sizes, size_t count) {
  REQUIRE(manifest->segment_count == count);
  for (size_t i = 0; i < count; i++) {
    const rw_segment_place *segment = &manifest->segments[i];
    REQUIRE(segment->size == sizes[i] && segment->offset + segment->size <= manifest->extent);
    REQUIRE(segment->offset %
                (sizes[i] >= RW_PAGED_SEGMENT ? RW_PAGE_SIZE : RW_SEGMENT_ALIGNMENT) ==
            0);
  }
}

/* A relay passes on what it was sent. */
static void check_relayed(const rw_manifest *manifest, const rankwire_v1_Manifest *sent,
                          upb_Arena *arena) {
  rankwire_v1_Manifest *relayed = rankwire_v1_Manifest_new(arena);
  rw_manifest_to_wire(manifest, relayed, arena);
  const uint64_t *(*const fields[])(const rankwire_v1_Manifest *, size_t *) = {
      rankwire_v1_Manifest_sizes, rankwire_v1_Manifest_stamps};
  for (size_t field = 0; field < RW_COUNT(fields); field++) {
    size_t counts[2];
    const uint64_t *before = fields[field](sent, &counts[0]);
    const uint64_t *after = fields[field](relayed, &counts[1]);
    REQUIRE(counts[0] == counts[1]);
    for (size_t i = 0; i < counts[0]; i++) {
      REQUIRE(before[i] == after[i]);
    }
  }
}

static bool take(const rankwire_v1_Manifest *message, bool wrong_size, upb_Arena *arena) {
  size_t count = 0;
  const uint64_t *sizes = rankwire_v1_Manifest_sizes(message, &count);
  uint64_t size = wrong_size;
  for (size_t i = 0; i < count; i++) {
    size += sizes[i];
  }
  rw_manifest *manifest = NULL;
  rw_error error;
  rw_status status = rw_manifest_from_wire(message, ID, size, &manifest, &error);
  if (status != RW_OK) {
    REQUIRE(manifest == NULL);
    fuzz_require_error(&error, status == RW_DATA_LOSS ? status : RW_RESOURCE_EXHAUSTED);
    return false;
  }
  REQUIRE(!wrong_size && manifest->id == ID && manifest->size == size);
  check_segments(manifest, sizes, count);
  check_blocks(manifest);
  check_relayed(manifest, message, arena);
  free(manifest);
  return true;
}

bool fuzz_one(upb_StringView input) {
  bool wrong_size = fuzz_take_byte(&input) % 2 == 1;
  upb_Arena *arena = rw_arena_create();
  const rankwire_v1_Manifest *message = rankwire_v1_Manifest_parse(input.data, input.size, arena);
  bool taken = message != NULL && take(message, wrong_size, arena);
  upb_Arena_Free(arena);
  return taken;
}
