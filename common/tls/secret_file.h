/* The file that holds the user's secret when no setting gives one. */
#pragma once

#include "common/config/settings.h"
#include "common/tls/files.h"

/* $XDG_CONFIG_HOME/rankwire/secret, or the same under ~/.config. If that neither exists nor can be
 * made, a file in a temporary folder that only this user can enter, which this makes. */
RW_MUST_USE rw_status rw_secret_path(rw_path *path, rw_error *error);
/* The same, but it makes no folder. So another user may yet take that name: never write there. */
RW_MUST_USE rw_status rw_secret_find(rw_path *path, rw_error *error);

/* Reads the file, after making it if there is none. Its text, trimmed, is the secret: the same as
 * would go in RANKWIRE_SECRET. The caller wipes `secret`. */
RW_MUST_USE rw_status rw_secret_load(const rw_path *path, char secret[RW_MAX_SECRET + 1],
                                     rw_error *error);
