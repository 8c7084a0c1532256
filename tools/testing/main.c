/* The main function of every Criterion binary. It speaks Bazel's test protocol: the filter, the
 * temporary folder and the JUnit report. Criterion's own report omits why a test was skipped. */
#include <criterion/criterion.h>
#include <criterion/internal/ordered-set.h>
#include <criterion/options.h>
#include <criterion/output.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* `--test_filter` is a part of either the target's label or "suite/test". */
static bool selected(const struct criterion_test *test) {
  const char *filter = getenv("TESTBRIDGE_TEST_ONLY");
  const char *target = getenv("TEST_TARGET");
  return filter == NULL || (target != NULL && strstr(target, filter) != NULL) ||
         strstr(test->data->identifier_, filter) != NULL;
}

static void apply_filter(struct criterion_test_set *tests) {
  FOREACH_SET(struct criterion_suite_set * suite, tests->suites) {
    FOREACH_SET(struct criterion_test * test, suite->tests) {
      if (!selected(test)) {
        test->data->disabled = true;
      }
    }
  }
}

static void write_attribute(FILE *out, const char *text) {
  for (const unsigned char *c = (const unsigned char *)text; *c != '\0'; c++) {
    if (*c < ' ' || *c > '~') {
      fputc('?', out);
    } else if (strchr("<>&\"", *c) != NULL) {
      fprintf(out, "&#%d;", *c);
    } else {
      fputc(*c, out);
    }
  }
}

static void write_case(FILE *out, const struct criterion_test_stats *stats) {
  fprintf(out, "<testcase classname=\"%s\" name=\"%s\">", stats->test->category, stats->test->name);
  if (stats->test_status == CR_STATUS_FAILED || stats->crashed || stats->timed_out) {
    fputs("<failure/>", out);
  } else if (stats->test_status == CR_STATUS_SKIPPED) {
    fputs("<skipped message=\"", out);
    write_attribute(out, stats->message != NULL ? stats->message : "disabled in its source");
    fputs("\"/>", out);
  }
  fputs("</testcase>\n", out);
}

static void write_report(FILE *out, struct criterion_global_stats *stats) {
  fputs("<testsuites><testsuite>\n", out);
  for (const struct criterion_suite_stats *suite = stats->suites; suite; suite = suite->next) {
    for (const struct criterion_test_stats *test = suite->tests; test; test = test->next) {
      if (selected(test->test)) {
        write_case(out, test);
      }
    }
  }
  fputs("</testsuite></testsuites>\n", out);
}

static bool run(struct criterion_test_set *tests) {
  if (tests->tests == 0) {
    fputs("this binary holds no tests\n", stderr);
    return false;
  }
  const char *temporary = getenv("TEST_TMPDIR");
  if (temporary != NULL) {
    setenv("XDG_CONFIG_HOME", temporary, 1);
  }
  const char *report = getenv("XML_OUTPUT_FILE");
  if (report != NULL) {
    criterion_register_output_provider("junit", write_report);
    criterion_add_output("junit", report);
  }
  apply_filter(tests);
  return criterion_run_all_tests(tests);
}

/* Criterion finds main by name, to divert its workers from it. */
__attribute__((visibility("default"))) int main(int argc, char **argv) {
  struct criterion_test_set *tests = criterion_initialize();
  bool passed = !criterion_handle_args(argc, argv, true) || run(tests);
  criterion_finalize(tests);
  return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
