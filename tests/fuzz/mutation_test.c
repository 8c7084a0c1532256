/* Runs the fuzz target FUZZ_NAME on its seeds, and on FUZZ_ROUNDS mutations of them that are the
 * same in every run. */
#include <criterion/criterion.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>

#include "tests/fuzz/support.h"

#define QUOTE(name) #name
#define SEEDS_OF(name) "tests/fuzz/seeds/" QUOTE(name) "/*"

typedef struct sample {
  char bytes[8192];
  size_t size;
} sample;

static void load(const char *path, sample *seed) {
  FILE *file = fopen(path, "rbe");
  cr_assert_not_null(file, "cannot open %s", path);
  seed->size = fread(seed->bytes, 1, sizeof seed->bytes, file);
  (void)fclose(file);
  cr_assert_lt(seed->size, sizeof seed->bytes, "%s is too large for a seed", path);
}

/* Overwrites a byte, cuts some out, or puts in some of `donor`'s. */
static void mutate(sample *input, const sample *donor, unsigned *state) {
  size_t at = fuzz_below(state, input->size + 1);
  char *here = input->bytes + at;
  size_t after = input->size - at;
  size_t kind = fuzz_below(state, 4);
  if (kind < 2 && after > 0) {
    *here = (char)(kind == 0 ? fuzz_below(state, 256) : (uint8_t)*here + fuzz_below(state, 5) - 2);
  } else if (kind == 2) {
    size_t size = fuzz_below(state, RW_MIN(after, (size_t)16) + 1);
    memmove(here, here + size, after - size);
    input->size -= size;
  } else {
    size_t from = fuzz_below(state, donor->size + 1);
    size_t room = RW_MIN(donor->size - from, sizeof input->bytes - input->size);
    size_t size = fuzz_below(state, room + 1);
    memmove(here + size, here, after);
    memcpy(here, donor->bytes + from, size);
    input->size += size;
  }
}

/* In memory of its own size, so that the sanitizer sees an overrun. */
static bool run(const sample *input) {
  char *exact = gpr_malloc(RW_MAX(input->size, (size_t)1));
  memcpy(exact, input->bytes, input->size);
  bool taken = fuzz_one((upb_StringView){exact, input->size});
  free(exact);
  return taken;
}

Test(FUZZ_NAME, invariants_hold_for_the_seeds_and_their_mutations) {
  glob_t paths;
  cr_assert_eq(glob(SEEDS_OF(FUZZ_NAME), 0, NULL, &paths), 0, "there are no seeds");
  size_t count = paths.gl_pathc;
  sample *seeds = gpr_malloc(count * sizeof *seeds);
  for (size_t i = 0; i < count; i++) {
    load(paths.gl_pathv[i], &seeds[i]);
    (void)run(&seeds[i]);
  }
  globfree(&paths);
  unsigned state = 1;
  int taken = 0;
  for (int round = 0; round < FUZZ_ROUNDS; round++) {
    sample input = seeds[fuzz_below(&state, count)];
    for (size_t left = 1 + fuzz_below(&state, 3); left > 0; left--) {
      mutate(&input, &seeds[fuzz_below(&state, count)], &state);
    }
    taken += run(&input);
  }
  free(seeds);
  cr_assert(taken > FUZZ_ROUNDS / 50 && taken < FUZZ_ROUNDS - (FUZZ_ROUNDS / 50),
            "%d of %d were taken: the seeds no longer reach both outcomes", taken, FUZZ_ROUNDS);
}
