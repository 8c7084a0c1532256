/* Creating, opening and mapping memfds, and remapping their ranges around a fork. */
#include "common/transport/shm/memfd_region.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/log.h"
#include "common/base/memory.h"
#include "common/base/mutex.h"
#include "common/base/random.h"

#define LABEL "rankwire-%016" PRIx64

/* A region that could shrink would let its peer end us with SIGBUS. */
enum { SEALS = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL };

/* A range that could not be mapped anew. It stays held, so that the peer writes nothing there. */
typedef struct rw_failed_range {
  size_t offset;
  size_t size;
  struct rw_failed_range *next;
} rw_failed_range;

static rw_mutex lock = RW_MUTEX(RW_LOCK_REGIONS);
static LIST_HEAD(, rw_region) regions;

static void before_fork(void) { rw_lock(&lock); }

static void in_parent(void) { rw_unlock(&lock); }

static void in_child(void) {
  LIST_EACH (each, &regions, regions) {
    /* Or the child's next mapping could take that place, and pass for the payload. */
    for (const rw_failed_range *range = each->failed; range != NULL; range = range->next) {
      // NOLINTNEXTLINE(bugprone-unused-return-value): nothing is left to try.
      (void)mmap(each->memory + range->offset, range->size, PROT_NONE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    }
    close(each->name.descriptor);
    each->memory = NULL;
  }
  LIST_INIT(&regions);
  rw_unlock(&lock);
}

RW_AT_FORK(RW_LOCK_REGIONS, before_fork, in_parent, in_child)

static rw_status fail_and_close(int descriptor, const char *doing, rw_error *error) {
  rw_fail(error, RW_UNAVAILABLE, "cannot %s shared memory: %s", doing, strerror(errno));
  if (descriptor >= 0) {
    close(descriptor);
  }
  return RW_UNAVAILABLE;
}

/* Inaccessible at first, or mlockall(MCL_FUTURE) would fill every hole. So would a core dump. */
static void *map_shared(void *place, int descriptor, size_t offset, size_t size) {
  void *memory = mmap(place, size, PROT_NONE, MAP_SHARED | (place == NULL ? 0 : MAP_FIXED),
                      descriptor, (off_t)offset);
  if (memory == MAP_FAILED) {
    return NULL;
  }
  (void)munlock(memory, size);
  if (madvise(memory, size, MADV_DONTFORK) == 0 && madvise(memory, size, MADV_DONTDUMP) == 0 &&
      mprotect(memory, size, PROT_READ | PROT_WRITE) == 0) {
    return memory;
  }
  if (place == NULL) {
    munmap(memory, size);
  }
  return NULL;
}

/* Takes over `descriptor`. */
static rw_status map(rw_region *region, int descriptor, uint64_t nonce, size_t size,
                     rw_error *error) {
  void *memory = map_shared(NULL, descriptor, 0, size);
  if (memory == NULL) {
    return fail_and_close(descriptor, "map", error);
  }
  *region = (rw_region){.memory = memory, .size = size, .name = {getpid(), descriptor, nonce}};
  rw_lock(&lock);
  LIST_INSERT_HEAD(&regions, region, regions);
  rw_unlock(&lock);
  return RW_OK;
}

/* A write past the limit would raise SIGXFSZ. */
static rw_status check_limit(size_t size, rw_error *error) {
  struct rlimit limit = {0};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < size) {
    return rw_fail(error, RW_UNAVAILABLE, "cannot use shared memory: `ulimit -f` is too low");
  }
  return RW_OK;
}

rw_region_name rw_region_from_wire(const rankwire_v1_Region *message) {
  return (rw_region_name){rankwire_v1_Region_process(message),
                          rankwire_v1_Region_descriptor(message),
                          rankwire_v1_Region_nonce(message)};
}

void rw_region_to_wire(const rw_region_name *name, rankwire_v1_Region *message) {
  rankwire_v1_Region_set_process(message, name->process);
  rankwire_v1_Region_set_descriptor(message, name->descriptor);
  rankwire_v1_Region_set_nonce(message, name->nonce);
}

rw_status rw_region_create(rw_region *region, size_t size, rw_error *error) {
  RW_TRY(check_limit(size, error));
  uint64_t nonce = rw_random_id();
  char label[32];
  (void)snprintf(label, sizeof label, LABEL, nonce);
  int descriptor = memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (descriptor < 0 || fchmod(descriptor, S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(descriptor, (off_t)size) != 0 || fcntl(descriptor, F_ADD_SEALS, SEALS) != 0) {
    return fail_and_close(descriptor, "make", error);
  }
  return map(region, descriptor, nonce, size, error);
}

static bool is_meant(const char *path, int found, const rw_region_name *name, size_t size) {
  char expected[64];
  char actual[sizeof expected] = "";
  struct stat status;
  (void)snprintf(expected, sizeof expected, "/memfd:" LABEL " (deleted)", name->nonce);
  return readlink(path, actual, sizeof actual - 1) > 0 && strcmp(actual, expected) == 0 &&
         fstat(found, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
         (size_t)status.st_size == size;
}

/* O_PATH has no effect on whatever a peer may have named, so that is looked at before it is opened.
 */
rw_status rw_region_open(rw_region *region, const rw_region_name *name, size_t size,
                         rw_error *error) {
  RW_TRY(check_limit(size, error));
  char path[64];
  (void)snprintf(path, sizeof path, "/proc/%d/fd/%d", name->process, name->descriptor);
  int found = open(path, O_PATH | O_CLOEXEC);
  if (found < 0) {
    return fail_and_close(found, "find the peer's", error);
  }
  (void)snprintf(path, sizeof path, "/proc/self/fd/%d", found);
  errno = EPERM;
  int descriptor = is_meant(path, found, name, size) ? open(path, O_RDWR | O_CLOEXEC) : -1;
  close(found);
  int seals = descriptor < 0 ? -1 : fcntl(descriptor, F_GET_SEALS);
  if (seals < 0 || (seals & SEALS) != SEALS) {
    return fail_and_close(descriptor, "open the peer's", error);
  }
  return map(region, descriptor, name->nonce, size, error);
}

void rw_region_close(rw_region *region) {
  rw_lock(&lock);
  uint8_t *memory = region->memory;
  if (memory != NULL) {
    LIST_REMOVE(region, regions);
    region->memory = NULL;
  }
  rw_unlock(&lock);
  if (memory != NULL) {
    munmap(memory, region->size);
    close(region->name.descriptor);
  }
  while (region->failed != NULL) {
    rw_failed_range *first = region->failed;
    region->failed = first->next;
    free(first);
  }
}

void rw_region_unmap_from(rw_region *region, size_t offset) {
  if (region->memory != NULL && munmap(region->memory + offset, region->size - offset) == 0) {
    region->size = offset;
  }
}

void rw_region_discard(const rw_region *region, size_t offset, size_t size) {
  (void)fallocate(region->name.descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                  (off_t)offset, (off_t)size);
}

/* A lock of this kind lasts until the last descriptor and the last mapping of one open file. */
static struct flock range(short type, size_t offset, size_t size) {
  return (struct flock){.l_type = type, .l_start = (off_t)offset, .l_len = (off_t)size};
}

rw_status rw_region_hold(const rw_region *region, size_t offset, rw_error *error) {
  struct flock byte = range(F_RDLCK, offset, 1);
  return fcntl(region->name.descriptor, F_OFD_SETLK, &byte) == 0
             ? RW_OK
             : fail_and_close(-1, "lock", error);
}

void rw_region_let_go(const rw_region *region, size_t offset) {
  struct flock byte = range(F_UNLCK, offset, 1);
  (void)fcntl(region->name.descriptor, F_OFD_SETLK, &byte);
}

/* Opens the file anew, with a lock on the range. -1 if either fails. */
static int open_and_hold(const rw_region *region, size_t offset, size_t size) {
  char path[32];
  (void)snprintf(path, sizeof path, "/proc/self/fd/%d", region->name.descriptor);
  int own = open(path, O_RDONLY | O_CLOEXEC);
  struct flock wanted = range(F_RDLCK, offset, size);
  if (own >= 0 && fcntl(own, F_OFD_SETLK, &wanted) != 0) {
    close(own);
    return -1;
  }
  return own;
}

void *rw_region_map_private(const rw_region *region, size_t offset, size_t size) {
  int own = open_and_hold(region, offset, size);
  if (own < 0) {
    return NULL;
  }
  void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, own, (off_t)offset);
  close(own);
  return memory == MAP_FAILED ? NULL : memory;
}

static void add_failure(rw_region *region, size_t offset, size_t size) {
  rw_failed_range *added = RW_NEW(rw_failed_range);
  *added = (rw_failed_range){offset, size, region->failed};
  region->failed = added;
}

static void drop_failure(rw_region *region, size_t offset) {
  for (rw_failed_range **link = &region->failed; *link != NULL; link = &(*link)->next) {
    rw_failed_range *found = *link;
    if (found->offset == offset) {
      *link = found->next;
      free(found);
      return;
    }
  }
}

/* A write to each page of a private mapping cuts it loose from the file. Other threads may be
 * writing there too. */
// NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes.
static void copy_pages(volatile uint8_t *memory, size_t size) {
  for (size_t at = 0; at < size; at += (size_t)getpagesize()) {
    __atomic_fetch_add(memory + at, 0, __ATOMIC_RELAXED);
  }
}

void rw_region_make_private(rw_region *region, size_t offset, size_t size) {
  int own = open_and_hold(region, offset, size);
  bool held = own >= 0;
  uint8_t *memory = region->memory + offset;
  if (mmap(memory, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED,
           held ? own : region->name.descriptor, (off_t)offset) == MAP_FAILED) {
    rw_log(RW_LOG_ERROR,
           "cannot hand a received payload on to a forked child, which will crash if it reads it: "
           "%s; release payloads before a fork, or raise vm.max_map_count",
           strerror(errno));
    add_failure(region, offset, size);
    /* A failure may have removed the mapping that was there. */
    if (msync(memory, size, MS_ASYNC) != 0) {
      map_shared(memory, region->name.descriptor, offset, size);
    }
  } else if (!held) {
    copy_pages(memory, size);
  }
  if (held) {
    close(own);
  }
}

void rw_region_make_shared(rw_region *region, size_t offset, size_t size) {
  drop_failure(region, offset);
  if (map_shared(region->memory + offset, region->name.descriptor, offset, size) == NULL) {
    add_failure(region, offset, size);
  }
}

bool rw_region_is_held(const rw_region *region, size_t offset, size_t size) {
  for (const rw_failed_range *failed = region->failed; failed != NULL; failed = failed->next) {
    if (failed->offset < offset + size && offset < failed->offset + failed->size) {
      return true;
    }
  }
  struct flock wanted = range(F_WRLCK, offset, size);
  return fcntl(region->name.descriptor, F_OFD_GETLK, &wanted) != 0 || wanted.l_type != F_UNLCK;
}
