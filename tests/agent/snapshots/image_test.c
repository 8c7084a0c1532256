/* Equal stamps mean equal bytes, even if the value is written to while it is published. */
#include "agent/snapshots/image.h"

#include <criterion/criterion.h>
#include <string.h>

enum { BLOCKS = 3, SIZE = BLOCKS * RW_BLOCK_SIZE };

/* The first half of a publish, which compares `value` with `base`, unless that is NULL. */
static rw_image *compare(uint64_t id, const rw_buffer *value, rw_image *base) {
  rw_manifest *manifest = NULL;
  rw_image *image = NULL;
  cr_assert_eq(rw_manifest_create(id, value, &manifest, NULL), RW_OK);
  if (base != NULL) {
    rw_image_find_unchanged(base, value, manifest);
  }
  cr_assert_eq(rw_image_create(manifest, &image, NULL), RW_OK);
  return image;
}

/* Fills and frees `image`. Each block must have that stamp, and be full of that byte. */
static void expect_filled(rw_image *image, const rw_buffer *value, const uint64_t stamps[BLOCKS],
                          const char *bytes) {
  static uint8_t expected[RW_BLOCK_SIZE];
  cr_assert_eq(rw_image_fill(image, value, NULL), RW_OK);
  for (size_t i = 0; i < BLOCKS; i++) {
    const rw_block *block = &image->manifest->blocks[i];
    memset(expected, bytes[i], sizeof expected);
    cr_expect_eq(block->stamp, stamps[i], "block %zu", i);
    cr_expect_arr_eq(rw_image_data(image) + block->offset, expected, block->size, "block %zu", i);
  }
  rw_image_unref(image);
}

Test(image, a_write_after_the_comparison_never_gets_an_old_stamp) {
  rw_buffer *value = rw_buffer_allocate(&(size_t){SIZE}, 1);
  uint8_t *bytes = rw_buffer_writable(value, 0);
  memset(bytes, 'a', SIZE);
  rw_image *first = compare(1, value, NULL);
  cr_assert_eq(rw_image_fill(first, value, NULL), RW_OK);

  memset(bytes, 'b', RW_BLOCK_SIZE);
  rw_image *with_base = compare(2, value, first);
  with_base->base = rw_image_ref(first);
  /* The version that it was compared with has been released since. */
  rw_image *without_base = compare(3, value, first);
  memset(bytes, 'c', SIZE);
  expect_filled(with_base, value, (uint64_t[]){2, 1, 1}, "caa");
  expect_filled(without_base, value, (uint64_t[]){3, 3, 3}, "ccc");

  cr_expect_eq(first->references, 1);
  rw_image_unref(first);
  rw_buffer_unref(value);
}
