"""An echo over a bare TCP socket between two processes."""

import contextlib
import multiprocessing
import os
import socket
from collections.abc import Iterator

from timing import Action

# Pieces of this size with this much unsent were faster than single calls on an untuned socket.
PIECE, UNSENT = 1 << 19, 1 << 20
# The ends spin for messages up to this size, and block for larger ones, whichever was faster.
SPIN_UP_TO = 1 << 20


class _End:
    def __init__(self, connection: socket.socket, size: int) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT)
        self._connection = connection
        self._message = memoryview(bytearray(b"x") * size)
        self._flags = socket.MSG_DONTWAIT if size <= SPIN_UP_TO else 0

    def send(self) -> None:
        for start in range(0, len(self._message), PIECE):
            self._connection.sendall(self._message[start : start + PIECE])

    def receive(self) -> bool:
        rest = self._message
        while rest:
            try:
                count = self._connection.recv_into(rest[:PIECE], 0, self._flags)
            except BlockingIOError:
                os.sched_yield()
                continue
            if count == 0:
                return False
            rest = rest[count:]
        return True

    def echo(self) -> None:
        self.send()
        self.receive()


@contextlib.contextmanager
def raw_echo(size: int) -> Iterator[Action]:
    """Like a call, the far end answers once it has the whole message. Buffers are reused."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("fork").Process(target=_serve, args=(listener, size))
        server.start()
        connection = socket.create_connection(listener.getsockname())
    with connection:
        yield _End(connection, size).echo
    server.join()


def _serve(listener: socket.socket, size: int) -> None:
    end = _End(listener.accept()[0], size)
    while end.receive():
        end.send()
