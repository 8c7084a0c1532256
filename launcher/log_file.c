/* Names, makes and writes the workers' log files. */
#include "launcher/log_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "common/base/error.h"
#include "launcher/line_writer.h"

static rw_status check_folder(const char *path, rw_error *error) {
  rw_path probe;
  RW_TRY(rw_folder_make(path, 0777, error));
  RW_TRY(rw_path_join(path, ".rankwire-XXXXXX", &probe, error));
  int fd = mkostemp(probe.text, O_CLOEXEC);
  if (fd < 0) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "cannot make a file in %s: %s", path,
                   strerror(errno));
  }
  close(fd);
  unlink(probe.text);
  return RW_OK;
}

rw_status rw_log_folder_open(const char *path, int32_t node, rw_log_folder *folder,
                             rw_error *error) {
  *folder = (rw_log_folder){.node = node};
  if (path == NULL) {
    return RW_OK;
  }
  rw_error cause;
  if (check_folder(path, &cause) != RW_OK) {
    return rw_fail(error, cause.code, "%s; give --log-dir a folder that you can write to",
                   cause.message);
  }
  struct tm now = {0};
  (void)gmtime_r(&(time_t){time(NULL)}, &now);
  (void)strftime(folder->time, sizeof folder->time, "%Y%m%dT%H%M%SZ", &now);
  return rw_path_absolute(path, &folder->path, error);
}

/* Never opens a file that exists, which another job or an earlier run may have made. Returns the
 * descriptor, or -1 with errno set. */
static int create(const rw_log_folder *folder, const char *process, rw_path *path) {
  for (int copy = 1;; copy++) {
    char name[96];
    char suffix[16] = "";
    if (copy > 1) {
      (void)snprintf(suffix, sizeof suffix, ".%d", copy);
    }
    (void)snprintf(name, sizeof name, "%s-%s%s.log", folder->time, process, suffix);
    if (rw_path_join(folder->path.text, name, path, NULL) != RW_OK) {
      errno = ENAMETOOLONG;
      return -1;
    }
    int fd = open(path->text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd >= 0 || errno != EEXIST) {
      return fd;
    }
  }
}

/* Returns 0 or errno. */
static int name_after(rw_log_folder *folder, rw_log_file *file, rw_rank rank,
                      int32_t restart_count) {
  char process[48];
  if (rank == RW_NO_RANK) {
    (void)snprintf(process, sizeof process, "node%d-spare%d", folder->node, folder->spares++);
  } else {
    (void)snprintf(process, sizeof process, "rank%d-start%d", rank, restart_count);
  }
  rw_path path;
  int fd = create(folder, process, &path);
  if (fd < 0) {
    return errno;
  }
  /* A spare's file replaces the empty one, which has reserved the name. */
  bool moved = file->path != NULL && rename(file->path, path.text) == 0;
  if (file->path != NULL) {
    close(moved ? fd : file->fd);
    free(file->path);
  }
  *file = (rw_log_file){.path = strdup(path.text), .fd = moved ? file->fd : fd, .rank = rank};
  if (file->path == NULL) {
    close(file->fd);
    return ENOMEM;
  }
  return 0;
}

rw_status rw_log_file_write(rw_log_folder *folder, rw_log_file *file, rw_rank rank,
                            int32_t restart_count, const char *data, size_t size, rw_error *error) {
  bool silent_spare = rank == RW_NO_RANK && size == 0;
  if (folder->path.text[0] == '\0' || file->closed || silent_spare) {
    return RW_OK;
  }
  bool named = file->path != NULL && file->rank == rank;
  int cause = named ? 0 : name_after(folder, file, rank, restart_count);
  cause = cause != 0 ? cause : rw_write_all(file->fd, data, size);
  if (cause == 0) {
    return RW_OK;
  }
  rw_fail(error, RW_UNAVAILABLE, "cannot write %s%s: %s; the job goes on without that log",
          file->path != NULL ? "" : "a file in ",
          file->path != NULL ? file->path : folder->path.text, strerror(cause));
  rw_log_file_close(file);
  return RW_UNAVAILABLE;
}

void rw_log_file_close(rw_log_file *file) {
  if (file->path != NULL) {
    close(file->fd);
    free(file->path);
  }
  *file = (rw_log_file){.closed = true};
}
