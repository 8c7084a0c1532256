/* Recognizes a socket by its inode, and changes it through a duplicate of its descriptor. */
#include "common/net/socket_handle.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/tcp.h>
#include <sys/stat.h>
#include <unistd.h>

bool rw_socket_handle_of(int descriptor, rw_socket_handle *handle, rw_address *peer) {
  struct sockaddr_storage raw = {0};
  socklen_t size = sizeof raw;
  struct stat file;
  if (fstat(descriptor, &file) != 0) {
    return false;
  }
  *handle = (rw_socket_handle){descriptor, file.st_dev, file.st_ino};
  return peer == NULL || (getpeername(descriptor, (struct sockaddr *)&raw, &size) == 0 &&
                          rw_address_from_socket((struct sockaddr *)&raw, peer));
}

static bool refers_to(int descriptor, const rw_socket_handle *handle) {
  struct stat file;
  return fstat(descriptor, &file) == 0 && file.st_dev == handle->device &&
         file.st_ino == handle->inode;
}

bool rw_socket_is_open(const rw_socket_handle *handle) {
  return refers_to(handle->descriptor, handle);
}

bool rw_socket_has_received(const rw_socket_handle *handle) {
  struct tcp_info info = {0};
  socklen_t size = sizeof info;
  return getsockopt(handle->descriptor, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
         info.tcpi_bytes_received > 0;
}

/* Or -1. Only a duplicate cannot change between the check and the use. The first check keeps us
 * from duplicating the program's files, since closing one would release their POSIX locks. */
static int duplicate(const rw_socket_handle *handle) {
  int copy = rw_socket_is_open(handle) ? fcntl(handle->descriptor, F_DUPFD_CLOEXEC, 0) : -1;
  if (copy >= 0 && !refers_to(copy, handle)) {
    close(copy);
    return -1;
  }
  return copy;
}

bool rw_socket_pause(const rw_socket_handle *handle, bool paused) {
  /* A connection that is made meanwhile inherits the filter, so it lets all else through. */
  enum { FLAGS_OFFSET = 13, SYN = 2, LENGTH = 4 };
  struct sock_filter drop_syn[LENGTH] = {
      BPF_STMT(BPF_LD | BPF_B | BPF_ABS, FLAGS_OFFSET),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, SYN, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, 0),
      BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
  };
  struct sock_fprog program = {LENGTH, drop_syn};
  int copy = duplicate(handle);
  if (copy < 0) {
    return false;
  }
  int option = paused ? SO_ATTACH_FILTER : SO_DETACH_FILTER;
  bool done = setsockopt(copy, SOL_SOCKET, option, &program, sizeof program) == 0;
  close(copy);
  return done;
}

bool rw_socket_disconnect(const rw_socket_handle *handle) {
  int copy = duplicate(handle);
  if (copy < 0) {
    return false;
  }
  bool ended = shutdown(copy, SHUT_RDWR) == 0;
  /* A ClientHello that has arrived would still be read, and cost a key exchange. */
  char unread[4096];
  while (ended && recv(copy, unread, sizeof unread, MSG_DONTWAIT) > 0) {
  }
  close(copy);
  return ended;
}
