"""A TCP relay on loopback, with which a test breaks the connections that it carries."""

import contextlib
import select
import socket
import struct
import threading

from support.command import free_addresses


def _split(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)


def _reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


class Relay:
    """Forwards `address` to `target`, both as "host:port". Close it, or use it in a `with`.

    Each method has taken effect when it returns. `accepted` counts the connections so far.
    """

    def __init__(self, target, address=None):
        self.target, self.address = target, address or free_addresses(1)[0]
        self.accepted = 0
        self._lock = threading.Lock()
        self._listener, self._closed = None, False
        self._other_end, self._unsent = {}, {}
        self._callers, self._paused = set(), set()
        self._answered, self._handshakes_to_cut, self._hang_up = set(), 0, _reset
        self._to_ignore, self._new, self._ignored = 0, set(), set()
        self.resume()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def cut(self):
        """Resets both ends of each open connection. What it had not passed on is lost."""
        with self._lock:
            for end in self._other_end:
                _reset(end)
            self._other_end, self._unsent, self._callers = {}, {}, set()

    def cut_handshakes(self, count, reset=True):
        """Ends `count` connections as their callers answer the target, which in TLS is with their
        certificate. Without `reset` it closes them in good order."""
        with self._lock:
            self._handshakes_to_cut = count
            self._hang_up = _reset if reset else socket.socket.close

    def ignore_next(self, count):
        """Passes nothing on from the next `count` new connections whose callers send anything."""
        with self._lock:
            self._to_ignore, self._new = count, set()

    @property
    def ignored(self):
        return len(self._ignored)

    def pause(self, requests=True, replies=True):
        """Holds back what goes to the target, and what comes from it. It still accepts."""
        with self._lock:
            self._paused = {caller for caller, on in ((True, requests), (False, replies)) if on}

    def refuse(self):
        """Closes its port. Open connections go on."""
        with self._lock:
            if self._listener:
                # Unlike a close, this does not wait for the thread to leave its poll.
                self._listener.shutdown(socket.SHUT_RDWR)
                self._listener.close()
            self._listener = None

    def resume(self):
        """Undoes `pause` and `refuse`."""
        with self._lock:
            self._paused = set()
            if not self._listener:
                self._listener = socket.create_server(_split(self.address))
                self._listener.setblocking(False)

    def close(self):
        self._closed = True
        self._thread.join()
        self.refuse()
        self.cut()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self):
        near = self._listener.accept()[0]
        try:
            far = socket.create_connection(_split(self.target))
        except OSError:
            _reset(near)
            return
        self.accepted += 1
        self._callers.add(near)
        self._new.add(near)
        for end, other in ((near, far), (far, near)):
            end.setblocking(False)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._other_end[end], self._unsent[end] = other, b""

    def _forward(self, source):
        sink = self._other_end[source]
        hang_up = socket.socket.close
        try:
            data = self._unsent[source] or source.recv(1 << 18)
            if data and self._to_ignore and source in self._new - self._ignored:
                self._to_ignore -= 1
                self._ignored.add(source)
            if data and source in self._ignored:
                self._unsent[source] = b""
                return
            if data and self._handshakes_to_cut and source in self._answered:
                self._handshakes_to_cut -= 1
                hang_up = self._hang_up
            elif data:
                if sink in self._callers:
                    self._answered.add(sink)
                self._unsent[source] = data
                self._unsent[source] = data[sink.send(data) :]
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        for end in (source, sink):
            del self._other_end[end], self._unsent[end]
            self._callers.discard(end)
            hang_up(end)

    def _sources(self):
        return [end for end in self._other_end if (end in self._callers) not in self._paused]

    def _run(self):
        while not self._closed:
            poller = select.poll()
            with self._lock:
                events = dict.fromkeys(filter(None, [self._listener]), select.POLLIN)
                for source in self._sources():
                    blocked = bool(self._unsent[source])
                    end = self._other_end[source] if blocked else source
                    events[end] = events.get(end, 0) | (
                        select.POLLOUT if blocked else select.POLLIN
                    )
                for end, mask in events.items():
                    poller.register(end, mask)
            poller.poll(10)
            with self._lock:
                if self._listener:
                    with contextlib.suppress(BlockingIOError):
                        self._accept()
                for source in self._sources():
                    if source in self._other_end:
                        self._forward(source)
