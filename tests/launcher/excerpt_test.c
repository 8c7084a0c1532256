/* Which of a failed worker's last lines the launcher repeats. */
#include "launcher/excerpt.h"

#include <argz.h>
#include <criterion/criterion.h>
#include <stdio.h>
#include <string.h>

#define HEADER "Traceback (most recent call last):\n"
#define FRAME "  File \"train.py\", line 1, in f\n"
#define TRACEBACK(exception) HEADER FRAME exception "\n"
#define CAUSE "\nThe above exception was the direct cause of the following exception:\n\n"
#define FOUND "the traceback of rank 5:\n"
#define LAST "the last error output of rank 5:\n"

static rw_tail *tail;

static void print(int times, const char *text) {
  tail = tail != NULL ? tail : rw_tail_create();
  for (int i = 0; i < times; i++) {
    for (const char *line = text; *line != '\0';) {
      size_t size = strcspn(line, "\r\n");
      size += line[size] != '\0';
      rw_tail_add(tail, line, size, 0);
      line += size;
    }
  }
}

static const char *excerpt_after(rw_time silence) {
  static char text[1 << 18];
  rw_excerpt excerpt = rw_tail_excerpt(tail, 5, silence);
  argz_stringify(excerpt.lines, excerpt.size, '\n');
  (void)snprintf(text, sizeof text, "%s\n", excerpt.count > 0 ? excerpt.lines : "");
  rw_excerpt_clear(&excerpt);
  free(tail);
  tail = NULL;
  return text;
}

static const char *excerpt_of(const char *text) {
  print(1, text);
  return excerpt_after(0);
}

static int count(const char *text, const char *part) {
  int found = 0;
  for (; (text = strstr(text, part)) != NULL; text++) {
    found++;
  }
  return found;
}

Test(excerpt, a_chain_is_whole_and_an_earlier_traceback_is_not_part_of_it) {
#define CHAIN TRACEBACK("OSError: one\ntwo\nthree\nfour") CAUSE TRACEBACK("KeyError: 'lr'")
  print(1, TRACEBACK("TimeoutError: logged"));
  print(9, "step\n");
  cr_expect_str_eq(excerpt_of(CHAIN), FOUND CHAIN);
#define REMOTE \
  "_RemoteTraceback: on worker \"w\"\n" TRACEBACK("KeyError") CAUSE TRACEBACK("KeyError")
  cr_expect_str_eq(excerpt_of("step\n" REMOTE), FOUND REMOTE);
#define UNRAISED "OSError: made\n" CAUSE TRACEBACK("KeyError")
  cr_expect_str_eq(excerpt_of("step\n" UNRAISED), FOUND UNRAISED);
}

Test(excerpt, what_is_printed_at_exit_is_left_out_and_a_message_of_several_lines_is_not) {
#define TORCH                           \
  "[rank5]: " HEADER "[rank5]: " FRAME  \
  "[rank5]: RuntimeError: CUDA error\n" \
  "[rank5]: For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
  print(1, TORCH);
  print(1, "Exception ignored in: <function Loader.__del__>\n" TRACEBACK("OSError"));
  print(1, "Exception in thread Thread-1:\n" TRACEBACK("OSError") CAUSE TRACEBACK("EOFError"));
  print(150, "tracker.py:254: UserWarning: leaked semaphore\n  warnings.warn(\n");
  cr_expect_str_eq(excerpt_of("[rank5]:[W1231 12:00] Warning: no destroy_process_group()\n\n"),
                   FOUND TORCH);
}

Test(excerpt, a_deep_traceback_loses_frames_and_keeps_each_exception) {
  print(1, "[rank5]: " HEADER);
  print(200, "[rank5]: " FRAME);
  print(1, "[rank5]: OSError: the cause\n" CAUSE HEADER);
  print(100, FRAME);
  print(1, "KeyError: 'lr'\n");
  print(50, "cleaning up\n");
  const char *text = excerpt_of("");
  cr_expect_eq(count(text, FRAME), 120);
  cr_expect(count(text, "[140 lines left out]") && count(text, "[40 lines left out]") &&
                count(text, "[32 lines left out]"),
            "%s", text);
  cr_expect(count(text, "OSError: the cause") && count(text, "KeyError: 'lr'"), "%s", text);
}

Test(excerpt, without_a_recent_traceback_it_is_a_crash_report_or_the_last_lines) {
  print(1, TRACEBACK("TimeoutError: logged"));
  print(101, "step\n");
  const char *text = excerpt_of("bad config");
  cr_expect(count(text, LAST) && count(text, "step\n") == 19 && count(text, "bad config\n"));

  print(1000, "step\n");
  print(1, "Fatal Python error: Segmentation fault\n\n");
  print(30, FRAME);
  text = excerpt_of("");
  cr_expect(count(text, FOUND "Fatal Python error") && count(text, FRAME) == 30, "%s", text);

  cr_expect_str_eq(excerpt_of("\n \n"), "\n");
  print(1, "loading\n");
  cr_expect_str_eq(excerpt_after(3600 * RW_SECOND),
                   "the last error output of rank 5, from 3600 s before its end:\nloading\n");
}

Test(excerpt, it_is_plain_text_with_only_the_last_state_of_a_progress_bar) {
  print(1000, "10%\r");
  cr_expect_str_eq(excerpt_of("20%\r\n\033[1;31mred\033[0m\t\033]0;title\a\xff\n"),
                   LAST "20%\nred \\x1b]0;title\\x07\\xff\n");
  char line[5000] = "";
  memset(line, 'x', sizeof line - 1);
  const char *text = excerpt_of(line);
  cr_expect(count(text, "x...\n") == 1 && strlen(text) < 1100);
}
