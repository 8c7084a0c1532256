/* Reads small files whole, and creates them atomically. */
#include "common/tls/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"
#include "common/base/memory.h"

static rw_status fail_errno(rw_error *error, const char *verb, const char *path) {
  return rw_fail(error, errno == ENOENT ? RW_NOT_FOUND : RW_FAILED_PRECONDITION, "cannot %s %s: %s",
                 verb, path, strerror(errno));
}

static rw_status concatenate(const char *head, const char *separator, const char *tail,
                             rw_path *path, rw_error *error) {
  if (snprintf(path->text, sizeof path->text, "%s%s%s", head, separator, tail) >= PATH_MAX) {
    return rw_fail(error, RW_INVALID_ARGUMENT, "the path %.100s... is too long", head);
  }
  return RW_OK;
}

rw_status rw_path_join(const char *folder, const char *name, rw_path *path, rw_error *error) {
  size_t size = strlen(folder);
  return concatenate(folder, size == 0 || folder[size - 1] == '/' ? "" : "/", name, path, error);
}

rw_status rw_path_absolute(const char *path, rw_path *absolute, rw_error *error) {
  rw_path base = {""};
  if (path[0] != '/' && getcwd(base.text, sizeof base.text) == NULL) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "cannot find %s from the working directory: %s",
                   path, strerror(errno));
  }
  return rw_path_join(base.text, path, absolute, error);
}

static rw_status read_open(int descriptor, const char *path, rw_file *file, rw_error *error) {
  struct stat status;
  if (fstat(descriptor, &status) != 0) {
    return fail_errno(error, "read", path);
  }
  if (!S_ISREG(status.st_mode) || (size_t)status.st_size > RW_MIB) {
    return rw_fail(error, RW_FAILED_PRECONDITION, "%s is not a regular file of at most 1 MiB",
                   path);
  }
  size_t size = (size_t)status.st_size;
  *file = (rw_file){.text = gpr_zalloc(size + 1), .mode = status.st_mode};
  for (ssize_t got = 1; got > 0 && file->size < size; file->size += (size_t)got) {
    got = TEMP_FAILURE_RETRY(read(descriptor, file->text + file->size, size - file->size));
    if (got < 0) {
      rw_status failure = fail_errno(error, "read", path);
      rw_file_release(file);
      return failure;
    }
  }
  return RW_OK;
}

rw_status rw_file_read(const char *path, rw_file *file, rw_error *error) {
  *file = (rw_file){0};
  /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    return fail_errno(error, "read", path);
  }
  rw_status status = read_open(descriptor, path, file, error);
  close(descriptor);
  return status;
}

void rw_file_release(rw_file *file) {
  if (file->text != NULL) {
    explicit_bzero(file->text, file->size);
  }
  free(file->text);
  *file = (rw_file){0};
}

rw_status rw_folder_make(const char *folder, mode_t mode, rw_error *error) {
  rw_path path;
  RW_TRY(rw_path_join(folder, "", &path, error));
  for (char *slash = path.text; *slash != '\0' && (slash = strchr(slash + 1, '/')) != NULL;) {
    *slash = '\0';
    if (access(path.text, F_OK) != 0 && mkdir(path.text, mode) != 0 && errno != EEXIST) {
      return fail_errno(error, "make the folder", path.text);
    }
    *slash = '/';
  }
  return RW_OK;
}

int rw_folder_lock(const char *folder) {
  int lock = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (lock >= 0) {
    (void)flock(lock, LOCK_EX);
  }
  return lock;
}

void rw_folder_unlock(int lock) {
  if (lock >= 0) {
    close(lock);
  }
}

rw_status rw_file_write_temporary(const char *path, const char *text, mode_t mode,
                                  rw_path *temporary, rw_error *error) {
  RW_TRY(concatenate(path, ".", "XXXXXX", temporary, error));
  int descriptor = mkostemp(temporary->text, O_CLOEXEC);
  if (descriptor < 0) {
    return fail_errno(error, "write", path);
  }
  ssize_t put = 0;
  for (size_t left = strlen(text); left > 0 && put >= 0; left -= (size_t)put) {
    text += put;
    put = TEMP_FAILURE_RETRY(write(descriptor, text, left));
  }
  rw_status status = RW_OK;
  if (put < 0 || fchmod(descriptor, mode) != 0 || fsync(descriptor) != 0) {
    status = fail_errno(error, "write", path);
    unlink(temporary->text);
  }
  close(descriptor);
  return status;
}

rw_status rw_file_create(const char *path, const char *text, mode_t mode, rw_error *error) {
  rw_path temporary;
  RW_TRY(rw_file_write_temporary(path, text, mode, &temporary, error));
  rw_status status = RW_OK;
  if (link(temporary.text, path) != 0) {
    status = errno == EEXIST ? rw_fail(error, RW_ALREADY_EXISTS, "%s already exists", path)
                             : fail_errno(error, "write", path);
  }
  unlink(temporary.text);
  return status;
}
