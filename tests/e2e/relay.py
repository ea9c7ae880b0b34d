"""A TCP relay on loopback that can refuse, cut, silence, slow down or stall connections."""

import ctypes
import select
import socket
import struct
import threading
import time
from contextlib import suppress

_SO_ATTACH_FILTER = 26
_DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))  # a BPF program: return 0


class _Link:
    def __init__(self, near, far):
        self.near, self.far = near, far
        self.is_silent = self.swallows = False
        self.ended = threading.Event()
        self.moved_at = time.monotonic()

    def cut(self):
        self.ended.set()
        for each in (self.near, self.far):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class Relay:
    def __init__(self, host, port):
        self._target = (host, port)
        self._flowing = threading.Event()
        self._listener = None
        self._links = set()
        self.port = 0
        self.bytes_up = 0  # passed on to the target
        self.bytes_per_s = None  # for each direction of each connection
        self.idle_limit_s = None  # a connection that carries nothing for this long is cut
        self.before_passing = lambda data, is_up: None  # may cut or silence, and `data` is then lost
        self.open()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def open(self):
        self.close()
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self.port = self._listener.getsockname()[1]
        self._accepting = threading.Thread(target=self._accept, args=[self._listener], daemon=True)
        self._accepting.start()

    def black_hole(self):
        """As in a partition: not even TCP's own probes are answered."""
        self.stall()
        ends = [end for link in list(self._links) for end in (link.near, link.far)]
        for each in filter(None, [self._listener, *ends]):
            with suppress(OSError):
                each.setsockopt(
                    socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(_DROP_ALL))
                )

    def stall(self):
        """Connections stay open and are accepted, and nothing passes."""
        self._flowing.clear()

    def silence(self, *, swallow=False):
        """As a stuck proxy: the open connections pass nothing more, not even their end. New ones work.

        With `swallow` it goes on reading from them, so that a sender never blocks.
        """
        for link in list(self._links):
            link.is_silent, link.swallows = True, swallow

    def cut(self):
        """Ends the open connections. New ones work."""
        for link in list(self._links):
            link.cut()

    def close(self):
        if self._listener:
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._accepting.join()
            self._listener.close()
            self._listener = None
        self.cut()
        self._flowing.set()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                near, _ = listener.accept()
                try:
                    far = socket.create_connection(self._target, timeout=5)
                except OSError:
                    near.close()
                    continue
                far.settimeout(None)
                self._links.add(link := _Link(near, far))
                threading.Thread(target=self._carry, args=[link], daemon=True).start()

    def _carry(self, link):
        down = threading.Thread(target=self._pump, args=[link, link.far, link.near], daemon=True)
        down.start()
        self._pump(link, link.near, link.far)
        down.join()
        self._links.discard(link)
        link.near.close()
        link.far.close()

    def _pump(self, link, source, sink):
        with suppress(OSError):
            while (data := self._read(link, source)) and self._flowing.wait():
                self.before_passing(data, sink is link.far)
                if link.is_silent and link.swallows:
                    continue
                if link.is_silent or link.ended.is_set():
                    break
                sink.sendall(data)
                link.moved_at = time.monotonic()
                if sink is link.far:
                    self.bytes_up += len(data)
                if self.bytes_per_s:
                    time.sleep(len(data) / self.bytes_per_s)
        if link.is_silent:
            link.ended.wait()
        with suppress(OSError):
            self._flowing.wait()
            sink.shutdown(socket.SHUT_WR)

    def _read(self, link, source):
        poll = select.poll()
        poll.register(source, select.POLLIN)
        while self.idle_limit_s and not poll.poll(100):
            if time.monotonic() - link.moved_at > self.idle_limit_s:
                link.cut()
        return source.recv(min(65536, self.bytes_per_s or 65536))
