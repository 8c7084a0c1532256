/* Keeps a ring of lines, and finds the traceback in it. */
#include "launcher/excerpt.h"

#include <argz.h>
#include <stdio.h>
#include <string.h>

#include "common/base/error.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/text.h"

/* A line fits in a message between launchers. */
enum { TAIL_LINES = 500, LINE_CAPACITY = RW_ERROR_SIZE - 8, MOST_LINES = 200, NONE = -1 };

/* How many lines are shown from the start and the end of something long. */
typedef struct budget {
  int first, last;
} budget;
static const budget of_frames = {20, 40};
static const budget after_exception = {12, 6};
static const budget in_all = {50, 100};
enum { WITHOUT_TRACEBACK = 20 };

/* A traceback that more lines follow was logged by a program that went on. */
enum { STALE_AFTER = 100 };
/* A traceback this soon after an exception is part of its message, as a remote one is. */
enum { NESTED_WITHIN = 4 };
#define NOTABLE_SILENCE (10 * RW_SECOND)

typedef enum visibility { SHOWN, NOISE, ELIDED } visibility;

typedef struct kept_line {
  uint64_t mark;
  visibility visibility;
  char text[LINE_CAPACITY];
} kept_line;

struct rw_tail {
  int oldest;
  int count;
  bool overwrite;
  kept_line lines[TAIL_LINES]; /* they cost memory only once they are used */
};

void rw_excerpt_add(rw_excerpt *excerpt, const char *line) {
  char cleaned[RW_ERROR_SIZE];
  rw_text_clean(cleaned, sizeof cleaned, line);
  if (excerpt->count < MOST_LINES && argz_add(&excerpt->lines, &excerpt->size, cleaned) == 0) {
    excerpt->count++;
  }
}

const char *rw_excerpt_next(const rw_excerpt *excerpt, const char *line) {
  return argz_next(excerpt->lines, excerpt->size, line);
}

void rw_excerpt_print(const rw_excerpt *excerpt) {
  for (const char *line = NULL; (line = rw_excerpt_next(excerpt, line)) != NULL;) {
    if (line == excerpt->lines) {
      rw_say("%s", line);
    } else {
      (void)fprintf(stderr, "%s%s\n", line[0] == '\0' ? "" : "    ", line);
    }
  }
}

void rw_excerpt_clear(rw_excerpt *excerpt) {
  free(excerpt->lines);
  *excerpt = (rw_excerpt){0};
}

rw_tail *rw_tail_create(void) { return calloc(1, sizeof(rw_tail)); }

static kept_line *line_at(rw_tail *tail, int index) {
  return &tail->lines[(tail->oldest + index) % TAIL_LINES];
}

/* The size of the terminal's control sequence at `text`, such as a color's, or 0. */
static size_t sequence_size(const char *text, size_t left) {
  if (left < 3 || text[0] != '\033' || text[1] != '[') {
    return 0;
  }
  size_t size = 2;
  while (size < left && text[size] >= ' ' && text[size] < '@') {
    size++;
  }
  return size < left && text[size] >= '@' && text[size] <= '~' ? size + 1 : 0;
}

static void copy_plain(char out[LINE_CAPACITY], const char *line, size_t size) {
  static const char cut[] = "...";
  size_t used = 0;
  size_t at = 0;
  while (at < size && used < LINE_CAPACITY - sizeof cut) {
    size_t skipped = sequence_size(line + at, size - at);
    if (skipped == 0) {
      out[used++] = (char)(line[at] == '\t' || line[at] == '\0' ? ' ' : line[at]);
    }
    at += RW_MAX(skipped, (size_t)1);
  }
  rw_text_copy(out + used, sizeof cut, at < size ? cut : "");
}

void rw_tail_add(rw_tail *tail, const char *line, size_t size, uint64_t mark) {
  bool overwrites = tail->overwrite;
  tail->overwrite = size > 0 && line[size - 1] == '\r';
  while (size > 0 && (line[size - 1] == '\n' || line[size - 1] == '\r')) {
    size--;
  }
  if (overwrites && size == 0) {
    return;
  }
  if (!overwrites && tail->count == TAIL_LINES) {
    tail->oldest = (tail->oldest + 1) % TAIL_LINES;
  } else if (!overwrites) {
    tail->count++;
  }
  kept_line *kept = line_at(tail, tail->count - 1);
  kept->mark = mark;
  copy_plain(kept->text, line, size);
}

/* Without the "[rank5]: " that PyTorch puts before each line of a traceback. */
static const char *body_at(rw_tail *tail, int index) {
  const char *text = line_at(tail, index)->text;
  if (strncmp(text, "[rank", strlen("[rank")) != 0) {
    return text;
  }
  const char *end = text + strlen("[rank");
  end += strspn(end, "0123456789");
  return strncmp(end, "]:", 2) == 0 ? end + 2 + (end[2] == ' ') : text;
}

static bool has(rw_tail *tail, int index, const char *words) {
  return index >= 0 && strstr(line_at(tail, index)->text, words) != NULL;
}

static bool is_indented(rw_tail *tail, int index) { return body_at(tail, index)[0] == ' '; }

static bool is_blank(rw_tail *tail, int index) {
  const char *body = body_at(tail, index);
  return body[strspn(body, " ")] == '\0';
}

/* Lines `first` to `last`, of which `last` names the final exception. */
typedef struct traceback {
  int first, last;
} traceback;

static int end_of_frames(rw_tail *tail, int header) {
  int index = header + 1;
  while (index < tail->count && is_indented(tail, index)) {
    index++;
  }
  /* An exception group is indented to its end. */
  bool unindented_end = index < tail->count && !is_indented(tail, header);
  return unindented_end ? index : index - 1;
}

static bool is_chained(rw_tail *tail, int header) {
  return has(tail, header - 2, "During handling of the above exception") ||
         has(tail, header - 2, "The above exception was the direct cause");
}

/* Takes in the lines above a header that say whose traceback it is, or what caused it. */
static int start_of(rw_tail *tail, int header) {
  if (is_chained(tail, header)) {
    /* A cause that was never raised has no traceback: only its message, before the sentence. */
    return RW_MAX(0, header - 4);
  }
  for (int above = 1; above <= 2; above++) {
    if (has(tail, header - above, "RemoteTraceback: ")) {
      return header - above;
    }
  }
  return header;
}

static void hide(rw_tail *tail, int first, int last) {
  for (int index = first; index <= last; index++) {
    line_at(tail, index)->visibility = NOISE;
  }
}

/* The main thread's last. Those of other threads, destructors and exit handlers are marked as
 * noise, since they tend to follow from it. */
static traceback find_traceback(rw_tail *tail) {
  traceback found = {NONE, NONE};
  traceback latest = {NONE, NONE};
  bool aside = false;
  for (int index = 0; index < tail->count; index++) {
    if (!has(tail, index, "Traceback (most recent call last):")) {
      continue;
    }
    bool introduced =
        has(tail, index - 1, "Exception ignored") || has(tail, index - 1, "Exception in thread");
    bool nested = !aside && index - latest.last <= NESTED_WITHIN;
    bool chained = is_chained(tail, index) && index - latest.last <= STALE_AFTER;
    if (introduced || latest.first == NONE || !(nested || chained)) {
      aside = introduced;
      latest.first = introduced ? index - 1 : start_of(tail, index);
    }
    index = latest.last = end_of_frames(tail, index);
    if (aside) {
      hide(tail, latest.first, latest.last);
    } else {
      found = latest;
    }
  }
  return found;
}

/* Where a report of a crash outside Python starts, or NONE. */
static int find_crash_report(rw_tail *tail) {
  int index = tail->count - 1;
  while (index >= 0 && !has(tail, index, "Fatal Python error: ") &&
         !has(tail, index, "terminate called ") && !has(tail, index, "==ERROR: ")) {
    index--;
  }
  return index;
}

static void hide_warnings(rw_tail *tail, int first) {
  bool in_warning = false;
  for (int index = first; index < tail->count; index++) {
    in_warning = strcasestr(line_at(tail, index)->text, "warning:") != NULL ||
                 (in_warning && is_indented(tail, index));
    /* An exception from a built-in function has no traceback: it follows in the next line. */
    if (in_warning || has(tail, index, "Exception ignored") ||
        has(tail, index - 1, "Exception ignored")) {
      hide(tail, index, index);
    }
  }
}

static int count_shown(rw_tail *tail, int first, int last) {
  int count = 0;
  for (int index = first; index <= last; index++) {
    count += line_at(tail, index)->visibility == SHOWN;
  }
  return count;
}

static void elide(rw_tail *tail, int first, int last, budget allowed) {
  int count = count_shown(tail, first, last);
  if (count <= allowed.first + allowed.last + 1) {
    return;
  }
  for (int index = first, seen = 0; index <= last; index++) {
    kept_line *line = line_at(tail, index);
    seen += line->visibility == SHOWN;
    if (line->visibility == SHOWN && seen > allowed.first && seen <= count - allowed.last) {
      line->visibility = ELIDED;
    }
  }
}

static void show_all(rw_tail *tail, int first, int last) {
  for (int index = first; index <= last; index++) {
    line_at(tail, index)->visibility = SHOWN;
  }
}

/* Sets each line's visibility, and returns the first of the excerpt. */
static int choose_lines(rw_tail *tail, bool *is_traceback) {
  int last = tail->count - 1;
  show_all(tail, 0, last);
  traceback found = find_traceback(tail);
  hide_warnings(tail, found.last + 1);
  *is_traceback = found.first != NONE && count_shown(tail, found.last + 1, last) <= STALE_AFTER;
  if (!*is_traceback) {
    show_all(tail, 0, last);
    int report = find_crash_report(tail);
    *is_traceback = report != NONE;
    return *is_traceback ? report : RW_MAX(0, tail->count - WITHOUT_TRACEBACK);
  }
  for (int index = found.first; index < found.last; index++) {
    int start = index;
    while (index < found.last && is_indented(tail, index)) {
      index++;
    }
    elide(tail, start, index - 1, of_frames);
  }
  elide(tail, found.last + 1, last, after_exception);
  return found.first;
}

static void add_heading(rw_excerpt *excerpt, rw_rank rank, rw_time silence) {
  char when[64] = "";
  if (silence >= NOTABLE_SILENCE) {
    (void)snprintf(when, sizeof when, ", from %.0f s before its end", rw_seconds(silence));
  }
  char heading[160];
  (void)snprintf(heading, sizeof heading,
                 "the %s of rank %d%s:", excerpt->is_traceback ? "traceback" : "last error output",
                 rank, when);
  rw_excerpt_add(excerpt, heading);
}

rw_excerpt rw_tail_excerpt(rw_tail *tail, rw_rank rank, rw_time silence) {
  rw_excerpt excerpt = {0};
  int first = choose_lines(tail, &excerpt.is_traceback);
  int last = tail->count - 1;
  while (last >= first && (line_at(tail, last)->visibility != SHOWN || is_blank(tail, last))) {
    last--;
  }
  if (last < first) {
    return excerpt;
  }
  elide(tail, first, last, in_all);
  excerpt.mark = line_at(tail, first)->mark;
  excerpt.followed_by = tail->count - 1 - last;
  add_heading(&excerpt, rank, silence);
  for (int index = first, elided = 0; index <= last; index++) {
    const kept_line *line = line_at(tail, index);
    elided += line->visibility == ELIDED;
    if (line->visibility == SHOWN && elided > 0) {
      char note[48];
      (void)snprintf(note, sizeof note, "[%d lines left out]", elided);
      rw_excerpt_add(&excerpt, note);
      elided = 0;
    }
    if (line->visibility == SHOWN) {
      rw_excerpt_add(&excerpt, line->text);
    }
  }
  return excerpt;
}
