/* Finds our sockets in /proc/self/fd, and closes them in a forked child. */
#include "common/net/fork_sockets.h"

#include <dirent.h>
#include <fcntl.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/list.h"
#include "common/base/mutex.h"

static rw_mutex claims_lock = RW_MUTEX(RW_LOCK_FORK_SOCKETS);
static LIST_HEAD(, rw_socket_claim) claims;

void rw_sockets_claim(rw_socket_claim *claim) {
  rw_lock(&claims_lock);
  LIST_INSERT_HEAD(&claims, claim, claims);
  rw_unlock(&claims_lock);
}

void rw_sockets_drop(rw_socket_claim *claim) {
  rw_lock(&claims_lock);
  LIST_REMOVE(claim, claims);
  rw_unlock(&claims_lock);
}

static bool is_claimed(int descriptor, bool listening) {
  struct sockaddr_storage raw = {0};
  struct sockaddr *generic = (struct sockaddr *)&raw;
  socklen_t size = sizeof raw;
  rw_address address;
  if ((listening ? getsockname(descriptor, generic, &size)
                 : getpeername(descriptor, generic, &size)) != 0 ||
      !rw_address_from_socket(generic, &address)) {
    return false;
  }
  LIST_EACH (claim, &claims, claims) {
    if (claim->listening == listening && claim->address.port == address.port &&
        (strcmp(claim->address.ip, address.ip) == 0 || rw_address_is_wildcard(&claim->address))) {
      return true;
    }
  }
  return false;
}

static void close_if_claimed(const char *name) {
  int descriptor = name[0] == '.' ? -1 : (int)strtol(name, NULL, 10);
  int protocol = 0;
  socklen_t size = sizeof protocol;
  if (descriptor >= 0 && getsockopt(descriptor, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) == 0 &&
      protocol == IPPROTO_TCP && (is_claimed(descriptor, true) || is_claimed(descriptor, false))) {
    close(descriptor);
  }
}

/* It must not allocate, as opendir does: another thread may have held the allocator's lock at the
 * fork, and not every allocator frees that lock in the child. */
static void close_claimed(void) {
  RW_ASSERT_HELD(&claims_lock);
  int folder = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) {
    return;
  }
  char entries[2048];
  for (ssize_t size = 0; (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;) {
    for (ssize_t at = 0; at < size;) {
      unsigned short length = 0;
      memcpy(&length, entries + at + offsetof(struct dirent64, d_reclen), sizeof length);
      close_if_claimed(entries + at + offsetof(struct dirent64, d_name));
      at += length;
    }
  }
  close(folder);
}

void rw_sockets_before_fork(void) { rw_lock(&claims_lock); }

void rw_sockets_after_fork(bool close_ours) {
  if (close_ours) {
    close_claimed();
  }
  rw_unlock(&claims_lock);
}
