/* Small files that hold secrets, keys and certificates: read whole, and created atomically. */
#pragma once

#include <limits.h>
#include <rankwire/error.h>
#include <sys/types.h>

typedef struct rw_path {
  char text[PATH_MAX];
} rw_path;

RW_MUST_USE rw_status rw_path_join(const char *folder, const char *name, rw_path *path,
                                   rw_error *error);

/* Links stay in it, so that it follows one that is later pointed elsewhere. */
RW_MUST_USE rw_status rw_path_absolute(const char *path, rw_path *absolute, rw_error *error);

typedef struct rw_file {
  char *text; /* terminated */
  size_t size;
  mode_t mode;
} rw_file;

/* Reads a regular file of at most 1 MiB. RW_NOT_FOUND if there is none. The message names the file
 * and the cause, and leaves the remedy to the caller. Free with rw_file_release, which wipes it. */
RW_MUST_USE rw_status rw_file_read(const char *path, rw_file *file, rw_error *error);
void rw_file_release(rw_file *file);

/* Makes the folder and any missing parents. */
RW_MUST_USE rw_status rw_folder_make(const char *folder, mode_t mode, rw_error *error);

/* Waits for other writers of the folder. Where it cannot be locked, as on NFS, a lone writer is
 * still right. Give the result to rw_folder_unlock. */
int rw_folder_lock(const char *folder);
void rw_folder_unlock(int lock);

/* Writes `text` through to the disk, in a new file beside `path` that the caller renames. */
RW_MUST_USE rw_status rw_file_write_temporary(const char *path, const char *text, mode_t mode,
                                              rw_path *temporary, rw_error *error);

/* Makes a file that is complete from the instant that it exists. RW_ALREADY_EXISTS if there is
 * one: of any number of processes that try at once, on NFS too, one wins. */
RW_MUST_USE rw_status rw_file_create(const char *path, const char *text, mode_t mode,
                                     rw_error *error);
