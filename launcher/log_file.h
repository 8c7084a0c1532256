/* The files of `--log-dir`: one for each process, with both of its streams as it wrote them. */
#pragma once

#include <rankwire/worker_table.h>
#include <stdbool.h>

#include "common/tls/files.h"

typedef struct rw_log_folder {
  rw_path path;  /* empty without --log-dir */
  char time[24]; /* of the launcher's start; it begins each file's name */
  int32_t node;
  int32_t spares; /* that have had a file */
} rw_log_folder;

/* Makes the folder, unless `path` is NULL, and fails if no file can be made in it. */
RW_MUST_USE rw_status rw_log_folder_open(const char *path, int32_t node, rw_log_folder *folder,
                                         rw_error *error);

/* Start from zeros. */
typedef struct rw_log_file {
  char *path; /* NULL unless it is open */
  int fd;
  rw_rank rank; /* that it is named after */
  bool closed;
} rw_log_file;

/* Appends to the file, which it first makes, or renames if its spare has got a rank. After a
 * failure the file is closed, and further calls do nothing. */
RW_MUST_USE rw_status rw_log_file_write(rw_log_folder *folder, rw_log_file *file, rw_rank rank,
                                        int32_t restart_count, const char *data, size_t size,
                                        rw_error *error);
void rw_log_file_close(rw_log_file *file);
