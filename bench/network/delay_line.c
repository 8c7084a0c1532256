/* A network with a delay, for kernels without netem. It makes a tun device in this network
 * namespace and another in a new one, both named DEVICE, prints "ready", and then holds each packet
 * between them for half the round trip. It drops nothing, and ends when its input does.
 * Usage: delay_line DEVICE ROUND_TRIP_MILLISECONDS */
#include <errno.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include "bench/calls/workload.h"
#include "common/base/clock.h"

/* A TCP segment that has yet to be cut to the MTU, and the header that says how to cut it. */
enum { LARGEST_PACKET = (64 << 10) + 256 };

typedef struct packet {
  struct packet *next;
  rw_time due;
  size_t size;
  char data[];
} packet;

typedef struct direction {
  int from;
  int to;
  packet *oldest;
  packet *newest;
} direction;

static void require_call(bool succeeded, const char *what) {
  if (!succeeded) {
    perror(what);
    _exit(EXIT_FAILURE);
  }
}

/* With the offloads of a real network card, so that the line takes little of the processors that
 * the contenders need. */
static int open_tun(const char *name) {
  int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
  require_call(fd >= 0, "cannot open /dev/net/tun");
  struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
  (void)snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
  require_call(ioctl(fd, TUNSETIFF, &request) == 0 &&
                   ioctl(fd, TUNSETOFFLOAD, (unsigned long)(TUN_F_CSUM | TUN_F_TSO4)) == 0,
               "cannot make a tun device");
  return fd;
}

static void take_one(direction *way, rw_time delay) {
  packet *taken = malloc(sizeof *taken + LARGEST_PACKET);
  bench_require(taken != NULL, "out of memory");
  ssize_t size = read(way->from, taken->data, LARGEST_PACKET);
  require_call(size > 0, "cannot read a packet");
  *taken = (packet){.due = rw_after(delay), .size = (size_t)size};
  *(way->oldest == NULL ? &way->oldest : &way->newest->next) = taken;
  way->newest = taken;
}

/* Returns how long it is until the next packet is due, or `longest` if that is less. */
static rw_time deliver_due(direction *way, rw_time longest) {
  while (way->oldest != NULL) {
    packet *due = way->oldest;
    rw_time left = due->due - rw_now();
    if (left > 0) {
      return left < longest ? left : longest;
    }
    /* EIO: the device is not up yet. */
    require_call(write(way->to, due->data, due->size) >= 0 || errno == EIO,
                 "cannot write a packet");
    way->oldest = due->next;
    free(due);
  }
  return longest;
}

int main(int argc, char **argv) {
  bench_require(argc == 3, "usage: delay_line DEVICE ROUND_TRIP_MILLISECONDS");
  rw_time delay = strtol(argv[2], NULL, 10) * RW_MILLISECOND / 2;
  int near = open_tun(argv[1]);
  require_call(unshare(CLONE_NEWNET) == 0, "cannot make a network namespace");
  int far = open_tun(argv[1]);
  require_call(puts("ready") >= 0 && fflush(stdout) == 0, "cannot print");

  direction ways[] = {{.from = near, .to = far}, {.from = far, .to = near}};
  struct pollfd inputs[] = {{near, POLLIN, 0}, {far, POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
  while (inputs[2].revents == 0) {
    rw_time pause = RW_SECOND / 2;
    for (size_t i = 0; i < 2; i++) {
      if ((inputs[i].revents & POLLIN) != 0) {
        take_one(&ways[i], delay);
      }
      pause = deliver_due(&ways[i], pause);
    }
    require_call(ppoll(inputs, 3, &(struct timespec){.tv_nsec = pause}, NULL) >= 0, "cannot poll");
  }
  _exit(EXIT_SUCCESS);
}
