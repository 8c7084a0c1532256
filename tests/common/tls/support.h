/* Each test runs in a process of its own, inside a new empty folder. */
#pragma once

#include <criterion/criterion.h>

#include "common/tls/certificate_folder.h"

#define SECRET "correct horse battery staple, twice over"
#define OTHER_SECRET "another secret that is just as long as that"

/* Asserts that an expression, which may use `&error`, gives RW_OK. */
#define ASSERT_OK(expression)                               \
  do {                                                      \
    rw_error error = {0};                                   \
    cr_assert_eq((expression), RW_OK, "%s", error.message); \
  } while (0)

void enter_scratch_folder(void);
void leave_scratch_folder(void);

void write_text(const char *path, const char *text, mode_t mode);
void expect_part(const char *text, const char *part);

/* Issues into `folder`, from the authority of `secret`, for `path` under spiffe://test/. The times
 * are in seconds from now. */
void issue_between(const char *folder, const char *secret, const char *path, time_t start,
                   time_t end);
void issue(const char *folder, const char *path);
