#include "common/net/fork_sockets.h"

#include <criterion/criterion.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <unistd.h>

/* More than one reading of the list of descriptors holds. */
enum { COPIES = 400 };

static int listen_anywhere(rw_address *address) {
  struct sockaddr_in bound = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  struct sockaddr *generic = (struct sockaddr *)&bound;
  socklen_t size = sizeof bound;
  int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  cr_assert(listener >= 0 && bind(listener, generic, size) == 0 && listen(listener, 1) == 0 &&
            getsockname(listener, generic, &size) == 0 && rw_address_from_socket(generic, address));
  return listener;
}

static void act_as_a_child(void) {
  rw_sockets_before_fork();
  rw_sockets_after_fork(true);
}

Test(sockets, a_child_closes_all_that_are_claimed_and_no_other) {
  rw_socket_claim claim = {.listening = true};
  int ours[COPIES] = {listen_anywhere(&claim.address)};
  for (size_t i = 1; i < COPIES; i++) {
    ours[i] = dup(ours[0]);
    cr_assert_geq(ours[i], 0);
  }
  int users = listen_anywhere(&(rw_address){0});
  rw_sockets_claim(&claim);
  act_as_a_child();
  rw_sockets_drop(&claim);
  for (size_t i = 0; i < COPIES; i++) {
    cr_assert_eq(fcntl(ours[i], F_GETFD), -1, "descriptor %d is still open", ours[i]);
  }
  cr_assert_eq(close(users), 0);
}

/* Only the sanitizer's allocator reports each call. */
#ifdef __SANITIZE_ADDRESS__
// NOLINTNEXTLINE(bugprone-reserved-identifier): the runtime's name.
int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void *, size_t),
                                              void (*)(const volatile void *));

static _Thread_local volatile int allocator_calls;

static void count_free(const volatile void *memory) {
  (void)memory;
  allocator_calls++;
}

static void count_malloc(const volatile void *memory, size_t size) {
  (void)size;
  count_free(memory);
}

Test(sockets, a_child_closes_them_without_the_allocator) {
  rw_socket_claim claim = {.listening = true};
  int ours = listen_anywhere(&claim.address);
  rw_sockets_claim(&claim);
  cr_assert_neq(__sanitizer_install_malloc_and_free_hooks(count_malloc, count_free), 0);
  int before = allocator_calls;
  act_as_a_child();
  int calls = allocator_calls - before;
  rw_sockets_drop(&claim);
  cr_assert_eq(calls, 0, "it called the allocator %d times", calls);
  cr_assert_eq(fcntl(ours, F_GETFD), -1);
}
#endif
