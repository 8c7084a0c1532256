/* A socket whose descriptor gRPC owns, and may close at any time without telling us. The number may
 * then be another file's, so each use compares the inode. */
#pragma once

#include <sys/types.h>

#include "common/net/address.h"

typedef struct rw_socket_handle {
  int descriptor;
  dev_t device;
  ino_t inode;
} rw_socket_handle;

/* `descriptor` must stay open during this call. Unless `peer` is NULL, this fails for a socket
 * that is no longer connected. */
bool rw_socket_handle_of(int descriptor, rw_socket_handle *handle, rw_address *peer);

bool rw_socket_is_open(const rw_socket_handle *handle);

/* Whether the peer has sent anything, read or not. Arbitrary once the socket is closed. */
bool rw_socket_has_received(const rw_socket_handle *handle);

/* Ends the connection, so that its owner reads the end of it and closes the descriptor. False if it
 * was closed already, or no descriptor is free. */
bool rw_socket_disconnect(const rw_socket_handle *handle);

/* While a listening socket is paused, the kernel drops its SYNs, which callers send again. False
 * if nothing was changed. */
bool rw_socket_pause(const rw_socket_handle *handle, bool paused);
