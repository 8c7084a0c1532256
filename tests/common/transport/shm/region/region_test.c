/* The kernel itself fails the system calls here, by a seccomp filter of the test's process. */
#include <criterion/criterion.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/memory.h"
#include "common/transport/shm/memfd_region.h"
#include "common/transport/shm/segment.h"

enum { SIZE = 1 << 20, OFFSET = 1 << 16, LENGTH = 1 << 16 };

static rw_region sender;
static rw_region receiver;

static void open_both(void) {
  cr_assert_eq(rw_region_create(&sender, SIZE, NULL), RW_OK);
  cr_assert_eq(rw_region_open(&receiver, &sender.name, SIZE, NULL), RW_OK);
  memset(sender.memory + OFFSET, 'a', LENGTH);
}

static void close_both(void) {
  rw_region_close(&receiver);
  rw_region_close(&sender);
}

TestSuite(region, .init = open_both, .fini = close_both);

static void fail_when(unsigned call, size_t argument, unsigned value) {
  struct sock_filter steps[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + (8 * argument)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOMEM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){RW_COUNT(steps), steps}) !=
          0) {
    cr_skip_test("this kernel takes no seccomp filter: %s", strerror(errno));
  }
}

Test(region, seals_that_cannot_be_read_do_not_pass_for_all_seals) {
  fail_when(SYS_fcntl, 1, F_GET_SEALS);
  cr_assert_eq(rw_region_open(&(rw_region){0}, &sender.name, SIZE, NULL), RW_UNAVAILABLE);
}

Test(region, memory_that_a_child_would_inherit_is_not_used) {
  fail_when(SYS_madvise, 2, MADV_DONTFORK);
  cr_assert_eq(rw_region_create(&(rw_region){0}, SIZE, NULL), RW_UNAVAILABLE);
}

/* Its peer would take it for dead, and erase the payloads that it holds. */
Test(region, a_segment_that_cannot_be_held_is_not_used) {
  rw_shm_segment *segment = NULL;
  rw_error error;
  fail_when(SYS_fcntl, 1, F_OFD_SETLK);
  cr_assert_eq(rw_shm_open(NULL, &segment, &error), RW_UNAVAILABLE);
  cr_assert_not_null(strstr(error.message, "cannot lock shared memory"));
}

Test(region, a_private_range_that_cannot_be_held_is_copied) {
  fail_when(SYS_fcntl, 1, F_OFD_SETLK);
  rw_region_make_private(&receiver, OFFSET, LENGTH);
  memset(sender.memory + OFFSET, 'b', LENGTH);
  rw_region_discard(&sender, OFFSET, LENGTH / 2);
  for (size_t i = 0; i < LENGTH; i++) {
    cr_assert_eq(receiver.memory[OFFSET + i], 'a');
  }
}

Test(region, a_range_that_cannot_be_shared_again_takes_no_further_payload) {
  fail_when(SYS_fcntl, 1, F_OFD_SETLK);
  rw_region_make_private(&receiver, OFFSET, LENGTH);
  fail_when(SYS_mmap, 3, MAP_SHARED | MAP_FIXED);
  rw_region_make_shared(&receiver, OFFSET, LENGTH);
  cr_assert(rw_region_is_held(&receiver, OFFSET, LENGTH));
  cr_assert_not(rw_region_is_held(&receiver, OFFSET + LENGTH, LENGTH));
}

Test(region, a_range_that_a_child_cannot_inherit_is_not_replaced_by_other_memory) {
  uint8_t *payload = receiver.memory + OFFSET;
  fail_when(SYS_mmap, 3, MAP_PRIVATE | MAP_FIXED);
  rw_region_make_private(&receiver, OFFSET, LENGTH);
  pid_t child = fork();
  if (child == 0) {
    void *other = mmap(payload, LENGTH, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    _exit(other == payload);
  }
  int status = -1;
  cr_assert(waitpid(child, &status, 0) == child && status == 0);
  cr_assert_eq(payload[LENGTH - 1], 'a');
  rw_region_make_shared(&receiver, OFFSET, LENGTH);
  cr_assert_not(rw_region_is_held(&receiver, OFFSET, LENGTH));
}
