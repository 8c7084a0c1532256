#include "common/net/socket_handle.h"

#include <criterion/criterion.h>
#include <poll.h>
#include <unistd.h>

typedef struct ends {
  int client, server;
} ends;

static ends connect_on_loopback(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  struct sockaddr *generic = (struct sockaddr *)&address;
  socklen_t size = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  ends made = {.client = socket(AF_INET, SOCK_STREAM, 0)};
  cr_assert(bind(listener, generic, size) == 0 && listen(listener, 1) == 0 &&
            getsockname(listener, generic, &size) == 0 && connect(made.client, generic, size) == 0);
  made.server = accept(listener, NULL, NULL);
  close(listener);
  return made;
}

Test(socket_handle, a_disconnect_drops_what_is_unread_and_leaves_the_descriptor_to_its_owner) {
  ends pair = connect_on_loopback();
  rw_socket_handle handle;
  rw_address peer;
  char byte = 0;
  cr_assert(rw_socket_handle_of(pair.server, &handle, &peer));
  cr_assert_str_eq(peer.ip, "127.0.0.1");
  cr_assert(write(pair.client, "x", 1) == 1 && recv(pair.server, &byte, 1, MSG_PEEK) == 1);
  cr_assert(rw_socket_disconnect(&handle));
  cr_assert(read(pair.server, &byte, 1) == 0 && read(pair.client, &byte, 1) == 0);
  cr_assert(rw_socket_is_open(&handle));
}

Test(socket_handle, another_socket_that_has_got_its_descriptor_is_left_alone) {
  ends old = connect_on_loopback();
  ends other = connect_on_loopback();
  rw_socket_handle handle;
  rw_address peer;
  char byte = 0;
  cr_assert(rw_socket_handle_of(old.server, &handle, &peer));
  cr_assert_eq(dup2(other.server, old.server), old.server);
  cr_assert_not(rw_socket_is_open(&handle));
  cr_assert_not(rw_socket_disconnect(&handle));
  cr_assert(write(other.client, "x", 1) == 1 && read(old.server, &byte, 1) == 1);
}

Test(socket_handle, a_paused_port_neither_accepts_nor_refuses) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  struct sockaddr *generic = (struct sockaddr *)&address;
  socklen_t size = sizeof address;
  int port = socket(AF_INET, SOCK_STREAM, 0);
  int early = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
  rw_socket_handle handle;
  cr_assert(rw_socket_handle_of(port, &handle, NULL) && bind(port, generic, size) == 0 &&
            listen(port, 2) == 0 && getsockname(port, generic, &size) == 0);
  cr_assert(rw_socket_pause(&handle, true));
  cr_assert(connect(early, generic, size) != 0);
  cr_assert_eq(poll(&(struct pollfd){.fd = early, .events = POLLOUT}, 1, 20), 0);
  cr_assert(rw_socket_pause(&handle, false));
  cr_assert_eq(connect(socket(AF_INET, SOCK_STREAM, 0), generic, size), 0);
}
