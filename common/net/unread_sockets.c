/* Finds the connections in /proc/self/fd that have bytes to read. */
#include "common/net/unread_sockets.h"

#include <dirent.h>
#include <stdlib.h>
#include <sys/ioctl.h>

static const rw_time scan_period = 250 * RW_MILLISECOND;

void rw_unread_sockets_clear(rw_unread_sockets *sockets) { rw_map_clear(&sockets->peers); }

static void add_if_unread(rw_unread_sockets *sockets, int descriptor) {
  struct sockaddr_storage raw = {0};
  socklen_t size = sizeof raw;
  int unread = 0;
  rw_address peer;
  if (getpeername(descriptor, (struct sockaddr *)&raw, &size) == 0 &&
      ioctl(descriptor, FIONREAD, &unread) == 0 && unread > 0 &&
      rw_address_from_socket((struct sockaddr *)&raw, &peer)) {
    rw_address_text key = rw_address_format(&peer);
    rw_map_put(&sockets->peers, RW_TEXT_KEY(key.text), sockets);
  }
}

static void scan(rw_unread_sockets *sockets) {
  RW_ASSERT_HELD(&sockets->lock);
  rw_map_clear(&sockets->peers);
  DIR *folder = opendir("/proc/self/fd");
  if (folder != NULL) {
    for (const struct dirent *entry = readdir(folder); entry != NULL; entry = readdir(folder)) {
      if (entry->d_name[0] != '.') {
        add_if_unread(sockets, (int)strtol(entry->d_name, NULL, 10));
      }
    }
    closedir(folder);
  }
  sockets->valid_until = rw_after(scan_period);
}

bool rw_unread_sockets_has(rw_unread_sockets *sockets, const rw_address *peer) {
  rw_address_text key = rw_address_format(peer);
  rw_lock(&sockets->lock);
  if (rw_now() >= sockets->valid_until) {
    scan(sockets);
  }
  bool found = rw_map_get(&sockets->peers, RW_TEXT_KEY(key.text)) != NULL;
  rw_unlock(&sockets->lock);
  return found;
}
