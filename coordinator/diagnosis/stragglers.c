/* Finds the workers that hold the others back in every step. In lockstep all have the same step
 * time, so it compares their work: the part of a step that is not spent waiting. */
#include "common/base/memory.h"
#include "coordinator/diagnosis/wording.h"

/* Even a straggler's quicker steps have this many times the work of its peers' usual ones. The
 * difference is also this share of their step, which they do spend waiting, and can be felt. */
static const double slower_by = 1.2;
static const double share_of_step = 0.1;
static const rw_time least_difference = RW_MILLISECOND;

typedef struct peer {
  uintptr_t cohort;
  rw_time work;
  int32_t worker;
} peer;

static int compare_peers(const void *one, const void *other) {
  const peer *first = one;
  const peer *second = other;
  if (first->cohort != second->cohort) {
    return first->cohort < second->cohort ? -1 : 1;
  }
  return (first->work > second->work) - (first->work < second->work);
}

/* Not one that has stopped making steps, whose figures are of the past. */
static bool is_stepping(const rw_diagnosed_worker *worker) {
  return worker->report != NULL && worker->report->low_work > 0 &&
         worker->progress_age < (10 * RW_SECOND) + (3 * worker->report->median_time);
}

static bool holds_back(const rw_report *suspect, const rw_report *usual) {
  rw_time difference = suspect->low_work - usual->median_work;
  rw_time more_waiting =
      (usual->median_time - usual->median_work) - (suspect->median_time - suspect->median_work);
  return (double)suspect->low_work >= slower_by * (double)usual->median_work &&
         difference >= least_difference &&
         (double)RW_MIN(difference, more_waiting) >= share_of_step * (double)usual->median_time;
}

static void add_verdict(const rw_diagnosis_input *input, const rw_report *slowest,
                        const rw_report *usual, rw_text_line *sentence) {
  rw_worker_set slow = {gpr_malloc((size_t)input->count * sizeof(int32_t)), 0};
  for (int32_t i = 0; i < input->count; i++) {
    if (input->workers[i].slow) {
      slow.workers[slow.count++] = i;
    }
  }
  rw_sentence_add_workers(sentence, input, slow);
  rw_sentence_add(sentence, " %s the others back: %s ", rw_by_number(slow, "holds", "hold"),
                  rw_by_number(slow, "it works", "the slowest works"));
  rw_sentence_add_time(sentence, slowest->median_work);
  rw_sentence_add(sentence, " in each step, and they work ");
  rw_sentence_add_time(sentence, usual->median_work);
  rw_sentence_add(sentence, " and wait ");
  rw_sentence_add_time(sentence, usual->median_time - usual->median_work);
  free(slow.workers);
}

void rw_find_stragglers(const rw_diagnosis_input *input, rw_diagnosis *diagnosis) {
  peer *peers = gpr_malloc((size_t)input->count * sizeof *peers);
  size_t count = 0;
  for (int32_t i = 0; i < input->count; i++) {
    const rw_diagnosed_worker *worker = &input->workers[i];
    if (is_stepping(worker)) {
      peers[count++] = (peer){worker->cohort, worker->report->median_work, i};
    }
  }
  qsort(peers, count, sizeof *peers, compare_peers);
  const rw_report *slowest = NULL;
  const rw_report *its_peer = NULL;
  for (size_t first = 0, end = 0; first < count; first = end) {
    while (end < count && peers[end].cohort == peers[first].cohort) {
      end++;
    }
    size_t middle = first + ((end - first - 1) / 2);
    const rw_report *usual = input->workers[peers[middle].worker].report;
    for (size_t i = middle + 1; i < end; i++) {
      rw_diagnosed_worker *suspect = &input->workers[peers[i].worker];
      suspect->slow = holds_back(suspect->report, usual);
      if (suspect->slow && (slowest == NULL || peers[i].work > slowest->median_work)) {
        slowest = suspect->report;
        its_peer = usual;
      }
    }
  }
  free(peers);
  if (slowest != NULL && diagnosis->count < RW_MAX_VERDICTS) {
    add_verdict(input, slowest, its_peer, &diagnosis->verdicts[diagnosis->count++]);
  }
}
