/* Bytes that wait in a socket are found by their sender's address. */
#include "common/net/unread_sockets.h"

#include <criterion/criterion.h>
#include <poll.h>
#include <unistd.h>

static rw_address address_of(int descriptor) {
  struct sockaddr_storage raw = {0};
  socklen_t size = sizeof raw;
  rw_address address;
  cr_assert(getsockname(descriptor, (struct sockaddr *)&raw, &size) == 0 &&
            rw_address_from_socket((struct sockaddr *)&raw, &address));
  return address;
}

static bool has_unread_from(int descriptor) {
  rw_unread_sockets sockets = {.lock = RW_MUTEX(RW_LOCK_UNREAD_SOCKETS)};
  rw_address sender = address_of(descriptor);
  bool found = rw_unread_sockets_has(&sockets, &sender);
  rw_unread_sockets_clear(&sockets);
  return found;
}

Test(unread_sockets, a_peer_is_found_from_its_send_until_our_read) {
  struct sockaddr_storage raw;
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  int client = socket(AF_INET, SOCK_STREAM, 0);
  socklen_t size = rw_address_to_socket(&(rw_address){.ip = "127.0.0.1"}, &raw);
  cr_assert(bind(listener, (struct sockaddr *)&raw, size) == 0 && listen(listener, 1) == 0 &&
            getsockname(listener, (struct sockaddr *)&raw, &size) == 0 &&
            connect(client, (struct sockaddr *)&raw, size) == 0);
  int server = accept(listener, NULL, NULL);
  char byte = 0;
  cr_assert_not(has_unread_from(client));
  cr_assert(write(client, &byte, 1) == 1 &&
            poll(&(struct pollfd){.fd = server, .events = POLLIN}, 1, -1) == 1);
  cr_assert(has_unread_from(client) && !has_unread_from(server));
  cr_assert_eq(read(server, &byte, 1), 1);
  cr_assert_not(has_unread_from(client));
  close(server);
  close(client);
  close(listener);
}
