"""A relay that looks at what it carries, so that a test can break a transfer at a chosen point."""

from support.relay import Relay

HOST = "127.0.0.2"


def in_front_of(address):
    """Where the tap of a loopback address listens: at the same port of another host."""
    return f"{HOST}:{address.rsplit(':', 1)[1]}"


class Tap(Relay):
    """`carried` counts the bytes of both directions, and `saw_marker` tells whether `marker` was
    among them. `openings` has the first bytes that each connection's caller sent.
    """

    def __init__(self, target, marker=None):
        self.carried, self.saw_marker, self.openings = 0, False, {}
        self._marker, self._limit, self._swallowed = marker, None, set()
        super().__init__(target, in_front_of(target))

    @property
    def connections(self):
        return len(self._callers)

    @property
    def paused(self):
        return bool(self._paused)

    def pause_after(self, size):
        """Pauses once it has carried this many more bytes."""
        with self._lock:
            self._limit = self.carried + size

    def swallow(self, count=None):
        """Drops all that comes on its oldest `count` connections, or on all that are open now."""
        with self._lock:
            for near in self._oldest()[:count]:
                self._swallowed |= {near, self._other_end[near]}

    def cut_oldest(self):
        with self._lock:
            self._close(self._oldest()[0])

    def _oldest(self):
        return [end for end in self._other_end if end in self._callers]

    def _close(self, source):
        for end in (source, self._other_end[source]):
            del self._other_end[end], self._unsent[end]
            self._callers.discard(end)
            end.close()

    def _forward(self, source):
        if not self._unsent[source]:
            try:
                data = source.recv(1 << 18)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self._close(source)
            if not data or source in self._swallowed:
                return
            self._note(source, data)
            self._unsent[source] = data
        super()._forward(source)

    def _note(self, source, data):
        self.carried += len(data)
        self.saw_marker |= self._marker is not None and self._marker in data
        if source in self._callers:
            self.openings.setdefault(source, data)
        if self._limit is not None and self.carried >= self._limit:
            self._limit, self._paused = None, {True, False}
