/* Writes workers, times and waits as words. */
#include "coordinator/diagnosis/wording.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MOST_ITEMS = 6, SHORTEST_RANGE = 4 };

void rw_sentence_add(rw_text_line *sentence, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  size_t used = strlen(sentence->text);
  rw_text_clean(sentence->text + used, sizeof sentence->text - used,
                rw_text_format(format, arguments).text);
  va_end(arguments);
}

/* How many of the set, from `first` on, are written as one item. */
static size_t item_length(const rw_diagnosis_input *input, rw_worker_set set, size_t first) {
  rw_rank rank = input->workers[set.workers[first]].rank;
  size_t length = 1;
  while (rank != RW_NO_RANK && first + length < set.count &&
         input->workers[set.workers[first + length]].rank == rank + (rw_rank)length) {
    length++;
  }
  return length >= SHORTEST_RANGE ? length : 1;
}

void rw_sentence_add_workers(rw_text_line *sentence, const rw_diagnosis_input *input,
                             rw_worker_set set) {
  bool ranked = input->workers[set.workers[0]].rank != RW_NO_RANK;
  rw_sentence_add(sentence, "%s%s ", ranked ? "rank" : "worker", rw_by_number(set, "", "s"));
  size_t at = 0;
  for (int items = 0; at < set.count && items < MOST_ITEMS; items++) {
    const rw_diagnosed_worker *worker = &input->workers[set.workers[at]];
    size_t length = item_length(input, set, at);
    if (at > 0) {
      rw_sentence_add(sentence, "%s", at + length == set.count ? " and " : ", ");
    }
    if (worker->rank == RW_NO_RANK) {
      rw_sentence_add(sentence, "\"%.40s\"", worker->name);
    } else if (length == 1) {
      rw_sentence_add(sentence, "%d", worker->rank);
    } else {
      rw_sentence_add(sentence, "%d-%d", worker->rank, worker->rank + (rw_rank)length - 1);
    }
    at += length;
  }
  if (at < set.count) {
    rw_sentence_add(sentence, " and %zu more", set.count - at);
  }
}

void rw_sentence_add_time(rw_text_line *sentence, rw_time span) {
  bool short_one = span < RW_SECOND;
  double number = rw_seconds(span) * (short_one ? 1000 : 1);
  rw_sentence_add(sentence, "%.*f %s", number < 10 ? 1 : 0, number, short_one ? "ms" : "s");
}

static void add_number(rw_text_line *sentence, uint64_t number) {
  uint64_t unit = 1;
  while (number / unit >= 1000) {
    unit *= 1000;
  }
  rw_sentence_add(sentence, " %" PRIu64, number / unit);
  for (unit /= 1000; unit > 0; unit /= 1000) {
    rw_sentence_add(sentence, ",%03" PRIu64, number / unit % 1000);
  }
}

void rw_sentence_add_wait(rw_text_line *sentence, const rw_reported_wait *wait) {
  rw_sentence_add(sentence, "%s", wait->operation);
  if (wait->subject[0] != '\0') {
    rw_sentence_add(sentence, " \"%s\"", wait->subject);
  }
  if (wait->kind == rankwire_v1_Wait_COLLECTIVE) {
    add_number(sentence, wait->sequence);
  }
}

rw_wait_text rw_wait_describe(const rw_diagnosis_input *input, const rw_reported_wait *wait) {
  rw_text_line sentence = {""};
  rw_sentence_add_wait(&sentence, wait);
  if (wait->kind == rankwire_v1_Wait_CALL && wait->peer != RW_NO_WORKER) {
    rw_sentence_add(&sentence, " to ");
    rw_sentence_add_workers(&sentence, input, (rw_worker_set){&(int32_t){wait->peer}, 1});
  }
  rw_wait_text out;
  rw_text_clean(out.text, sizeof out.text, sentence.text);
  return out;
}
