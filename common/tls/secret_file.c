/* Finds, makes and reads the user's secret file. */
#include "common/tls/secret_file.h"

#include <errno.h>
#include <libgen.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/base/memory.h"

enum { RANDOM_BYTES = 32 };

static rw_status path_in_home(rw_path *path, rw_error *error) {
  /* The XDG specification says to ignore a relative path. */
  const char *config = getenv("XDG_CONFIG_HOME");
  if (config != NULL && config[0] == '/') {
    return rw_path_join(config, "rankwire/secret", path, error);
  }
  const char *home = getenv("HOME");
  struct passwd entry;
  char strings[4096];
  if (home == NULL || home[0] == '\0') {
    struct passwd *found = NULL;
    (void)getpwuid_r(geteuid(), &entry, strings, sizeof strings, &found);
    if (found == NULL) {
      return rw_fail(error, RW_NOT_FOUND, "there is no home folder");
    }
    home = entry.pw_dir;
  }
  return rw_path_join(home, ".config/rankwire/secret", path, error);
}

static bool exists_or_can_be_made(rw_path path) {
  struct stat status;
  if (lstat(path.text, &status) == 0) {
    return true;
  }
  char *folder = path.text;
  do {
    folder = dirname(folder);
  } while (stat(folder, &status) != 0 && strcmp(folder, "/") != 0 && strcmp(folder, ".") != 0);
  /* Root passes the test of access in /proc too. */
  return access(folder, W_OK | X_OK) == 0 && stat(folder, &status) == 0 &&
         S_ISDIR(status.st_mode) && (status.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)) != 0;
}

/* Whether no other user can remove or replace what we make in it. */
static bool is_safe_parent(const char *folder) {
  struct stat status;
  return folder != NULL && folder[0] == '/' && stat(folder, &status) == 0 &&
         (status.st_uid == 0 || status.st_uid == geteuid()) &&
         ((status.st_mode & S_ISVTX) != 0 || (status.st_mode & (S_IWGRP | S_IWOTH)) == 0);
}

/* Every process of the user comes to the same folder, since each passes over the names that others
 * have taken, in the same order. */
static bool find_private_folder(const char *parent, bool make, rw_path *folder) {
  for (unsigned number = 0;; number++) {
    char name[48];
    (void)snprintf(name, sizeof name, "rankwire-%u-%u", geteuid(), number);
    if (rw_path_join(parent, name, folder, NULL) != RW_OK) {
      return false;
    }
    bool made = make && mkdir(folder->text, S_IRWXU) == 0;
    struct stat status;
    if (lstat(folder->text, &status) != 0) {
      return !make && errno == ENOENT && access(parent, W_OK) == 0;
    }
    bool ours = S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
                (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
    /* Some file systems keep no owners or modes. */
    if (ours || made) {
      return ours;
    }
  }
}

static rw_status locate(bool make, rw_path *path, rw_error *error) {
  if (path_in_home(path, error) == RW_OK && exists_or_can_be_made(*path)) {
    return RW_OK;
  }
  /* TMPDIR comes last, since a job and the shell that asks for its status may not share it. */
  const char *parents[] = {"/tmp", "/dev/shm", getenv("TMPDIR")};
  for (size_t i = 0; i < RW_COUNT(parents); i++) {
    rw_path folder;
    if (is_safe_parent(parents[i]) && find_private_folder(parents[i], make, &folder)) {
      return rw_path_join(folder.text, "secret", path, error);
    }
  }
  return rw_fail(error, RW_FAILED_PRECONDITION,
                 "cannot make a secret in the home folder, /tmp, /dev/shm or TMPDIR: set "
                 "RANKWIRE_SECRET, or XDG_CONFIG_HOME to a folder of your own");
}

rw_status rw_secret_path(rw_path *path, rw_error *error) { return locate(true, path, error); }

rw_status rw_secret_find(rw_path *path, rw_error *error) { return locate(false, path, error); }

static rw_status create(const rw_path *path, rw_error *error) {
  rw_path folder = *path;
  RW_TRY(rw_folder_make(dirname(folder.text), S_IRWXU, error));
  unsigned char bytes[RANDOM_BYTES];
  if (getentropy(bytes, sizeof bytes) != 0) {
    return rw_fail(error, RW_INTERNAL, "cannot get random bytes: %s", strerror(errno));
  }
  char text[(2 * sizeof bytes) + sizeof "\n"];
  for (size_t i = 0; i < sizeof bytes; i++) {
    (void)snprintf(text + (2 * i), sizeof text - (2 * i), "%02x\n", bytes[i]);
  }
  rw_status status = rw_file_create(path->text, text, S_IRUSR | S_IWUSR, error);
  explicit_bzero(bytes, sizeof bytes);
  explicit_bzero(text, sizeof text);
  if (status == RW_OK) {
    rw_log(RW_LOG_INFO, "made a new secret in %s", path->text);
  }
  return status == RW_ALREADY_EXISTS ? RW_OK : status;
}

static rw_status accept_file(const char *path, const rw_file *file, char secret[RW_MAX_SECRET + 1],
                             rw_error *error) {
  if ((file->mode & (S_IRWXG | S_IRWXO)) != 0) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "other users have access to the secret in %s (mode %03o): run `chmod 600` on "
                   "it, or delete it to get a new one",
                   path, file->mode & ACCESSPERMS);
  }
  bool is_text = strlen(file->text) == file->size;
  RW_TRY(rw_secret_accept(path, is_text ? file->text : NULL, secret, error));
  if (secret[0] == '\0') {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "%s is %s: put the job's secret in it, or delete it to get a new one", path,
                   is_text ? "empty" : "not plain text");
  }
  return RW_OK;
}

rw_status rw_secret_load(const rw_path *path, char secret[RW_MAX_SECRET + 1], rw_error *error) {
  rw_file file;
  rw_error cause;
  rw_status status = rw_file_read(path->text, &file, &cause);
  /* Several processes may create it at once, so each uses what it reads back. */
  if (status == RW_NOT_FOUND && create(path, &cause) == RW_OK) {
    status = rw_file_read(path->text, &file, &cause);
  }
  if (status != RW_OK) {
    return rw_fail(error, RW_FAILED_PRECONDITION,
                   "%s; set RANKWIRE_SECRET, or XDG_CONFIG_HOME to a folder of your own",
                   cause.message);
  }
  status = accept_file(path->text, &file, secret, error);
  rw_file_release(&file);
  return status;
}
