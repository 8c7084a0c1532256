/* `rankwire stack`: asks the workers for their stacks, and folds those that are alike. */
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/flags.h"
#include "cli/inspection.h"
#include "cli/stacks.h"
#include "common/base/memory.h"
#include "common/grpc/methods.h"

static const char help[] =
    "Usage: rankwire stack [OPTION]... [WORKER]...\n"
    "Prints the Python stack of every thread of each WORKER (a name, or else a rank), or of all,\n"
    "with the most recent call last. Workers whose stacks are alike are shown once, and the\n"
    "smallest group comes first.\n"
    "\n" RW_LAUNCH_HELP RW_COORDINATOR_HELP RW_JOB_HELP;

static char *clean_lines(upb_StringView raw) {
  char *copy = strndup(raw.size == 0 ? "" : raw.data, raw.size);
  char *text = NULL;
  size_t size = 0;
  FILE *out = copy == NULL ? NULL : open_memstream(&text, &size);
  if (out != NULL) {
    char *rest = NULL;
    for (char *at = strtok_r(copy, "\n", &rest); at != NULL; at = strtok_r(NULL, "\n", &rest)) {
      rw_text_line line;
      rw_text_clean(line.text, sizeof line.text, at);
      (void)fprintf(out, "%s\n", line.text);
    }
    (void)fclose(out);
  }
  free(copy);
  return text;
}

static rw_status fetch(const rw_inspection *inspection, const rw_job_row *worker, char **text,
                       rw_error *error) {
  rw_blocking_call call = {.arena = rw_arena_create()};
  rw_status status = rw_inspection_call(inspection, worker, RW_PATH_GET_STACK, &call,
                                        RW_INSPECTION_TIMEOUT, error);
  if (status == RW_OK) {
    const rankwire_v1_Stack *stack =
        rankwire_v1_Stack_parse(call.reply.data, call.reply.size, call.arena);
    *text = stack == NULL ? NULL : clean_lines(rankwire_v1_Stack_text(stack));
    status = *text != NULL ? RW_OK : rw_fail(error, RW_UNKNOWN, "its answer cannot be read");
  }
  upb_Arena_Free(call.arena);
  return status;
}

rw_status rw_stack_fetch(rw_runtime *runtime, const char *job, const rw_job_row *worker,
                         char **text, rw_error *error) {
  rw_inspection inspection;
  rw_status status = rw_inspection_open(&inspection, runtime, job, error);
  if (status == RW_OK) {
    status = fetch(&inspection, worker, text, error);
  }
  rw_inspection_close(&inspection);
  return status;
}

typedef struct answer {
  size_t row;
  bool wanted;
  bool failed;
  char *text; /* the stack, or why there is none; NULL without memory */
  uint64_t digest;
  size_t group_size;
  size_t first_row; /* of its group */
} answer;

typedef struct survey {
  rw_job_view view;
  rw_inspection inspection;
  answer *answers;
  size_t count;
} survey;

/* Without the numbers in threads' names, which count the threads that came before. */
static uint64_t digest_of(const char *text) {
  uint64_t digest = 0;
  for (bool in_name = false; *text != '\0'; text++) {
    in_name = *text != '\n' && (in_name || strncmp(text, "Thread \"", strlen("Thread \"")) == 0);
    if (!in_name || !isdigit((unsigned char)*text)) {
      digest = rw_text_digest(digest, (char[]){*text, '\0'});
    }
  }
  return digest;
}

static void ask(void *context, size_t index) {
  survey *all = context;
  answer *each = &all->answers[index];
  rw_job_row worker = rw_job_view_row(&all->view, each->row);
  rw_error error;
  if (fetch(&all->inspection, &worker, &each->text, &error) != RW_OK) {
    each->failed = true;
    rw_error_prefix(&error, "No stack");
    each->text = clean_lines(rw_view(error.message));
  }
  each->digest = digest_of(each->text == NULL ? "" : each->text);
}

static rw_status want(survey *all, const char *word, rw_error *error) {
  for (size_t i = 0; i < all->count; i++) {
    if (word[0] != '\0' && strcmp(rw_job_view_row(&all->view, i).name, word) == 0) {
      all->answers[i].wanted = true;
      return RW_OK;
    }
  }
  long rank = 0;
  if (!rw_text_to_integer(word, 0, (long)all->view.worker_count - 1, &rank)) {
    return rw_fail(
        error, RW_NOT_FOUND,
        "the job has no worker \"%s\": give a name or a rank that `rankwire status` shows", word);
  }
  all->answers[rank].wanted = true;
  return RW_OK;
}

static rw_status choose(survey *all, char **words, int word_count, rw_error *error) {
  all->count = all->view.worker_count + all->view.candidate_count;
  all->answers = calloc(all->count + 1, sizeof *all->answers);
  if (all->answers == NULL) {
    return rw_fail(error, RW_RESOURCE_EXHAUSTED, "no memory for %zu workers", all->count);
  }
  for (int i = 0; i < word_count; i++) {
    RW_TRY(want(all, rw_flags_trim(words[i]), error));
  }
  size_t chosen = 0;
  for (size_t i = 0; i < all->count; i++) {
    if (word_count == 0 || all->answers[i].wanted) {
      all->answers[chosen++].row = i;
    }
  }
  all->count = chosen;
  return RW_OK;
}

#define ORDER_BY(field) \
  if (a->field != b->field) return a->field < b->field ? -1 : 1

static int compare(const void *left, const void *right) {
  const answer *a = left;
  const answer *b = right;
  ORDER_BY(group_size);
  ORDER_BY(first_row);
  ORDER_BY(digest);
  ORDER_BY(row);
  return 0;
}

/* The first sort brings each group together, and the second orders the groups. */
static void fold(answer *answers, size_t count) {
  qsort(answers, count, sizeof *answers, compare);
  for (size_t first = 0, end = 0; first < count; first = end) {
    while (end < count && answers[end].digest == answers[first].digest) {
      end++;
    }
    for (size_t i = first; i < end; i++) {
      answers[i].group_size = end - first;
      answers[i].first_row = answers[first].row;
    }
  }
  qsort(answers, count, sizeof *answers, compare);
}

/* `rank 2 (worker2):`, `ranks 0, 1, 3-999:`, or with workers that have no rank, their names. */
static void print_members(const rw_job_view *view, const answer *group) {
  size_t size = group->group_size;
  size_t ranked = 0;
  while (ranked < size && group[ranked].row < view->worker_count) {
    ranked++;
  }
  for (size_t i = 0; i < ranked; i++) {
    const char *noun = ranked > 1 ? "ranks " : "rank ";
    printf("%s%zu", i > 0 ? ", " : noun, group[i].row);
    size_t last = i;
    while (last + 1 < ranked && group[last + 1].row == group[last].row + 1) {
      last++;
    }
    if (last >= i + 3) {
      printf("-%zu", group[last].row);
      i = last;
    }
  }
  for (size_t i = ranked; i < size; i++) {
    printf("%s%s", i > 0 ? ", " : "", rw_job_view_row(view, group[i].row).name);
  }
  rw_job_row first = rw_job_view_row(view, group->row);
  printf(size == 1 && ranked == 1 && first.name[0] != '\0' ? " (%s):\n" : "%.0s:\n", first.name);
}

/* Returns whether any worker has answered. */
static bool print_groups(const survey *all) {
  bool answered = false;
  for (size_t i = 0; i < all->count; i += all->answers[i].group_size) {
    const answer *group = &all->answers[i];
    answered |= !group->failed;
    printf("%s", i > 0 ? "\n" : "");
    print_members(&all->view, group);
    for (const char *line = group->text; line != NULL && *line != '\0';) {
      int size = (int)strcspn(line, "\n");
      printf("  %.*s\n", size, line);
      line += size + (line[size] != '\0');
    }
  }
  return answered;
}

static rw_status show_stacks(survey *all, const rw_options *options, char **words, int word_count,
                             rw_error *error) {
  RW_TRY(rw_job_view_open(&all->view, options, RW_ROLE_OBSERVER, error));
  RW_TRY(rw_inspection_open_view(&all->inspection, &all->view, error));
  RW_TRY(choose(all, words, word_count, error));
  rw_inspection_for_each(all->count, ask, all);
  fold(all->answers, all->count);
  bool answered = print_groups(all);
  for (size_t i = 0; i < all->count; i++) {
    free(all->answers[i].text);
  }
  (void)fflush(stdout);
  return answered ? RW_OK : rw_fail(error, RW_UNAVAILABLE, "no worker has given its stack");
}

int rw_cli_stack(int argc, char **argv) {
  static const struct option table[] = {RW_LAUNCH_FLAG, RW_COORDINATOR_FLAG, RW_JOB_FLAGS};
  rw_options options = RW_OPTIONS_INIT;
  rw_flags flags = {"stack", help, table, .options = &options, .takes_arguments = true};
  (void)rw_flags_next(&flags, argc, argv);
  survey all = {.view.launch = flags.launch};
  rw_error error;
  rw_status status = show_stacks(&all, &options, argv + optind, argc - optind, &error);
  free(all.answers);
  rw_inspection_close(&all.inspection);
  rw_job_view_close(&all.view);
  return status == RW_OK ? EXIT_SUCCESS : rw_cli_failed(&error);
}
