"""An echo over a bare TCP socket between two processes: the most that the kernel gives."""

import contextlib
import multiprocessing
import socket
from collections.abc import Iterator

from timing import Action


@contextlib.contextmanager
def raw_echo(size: int) -> Iterator[Action]:
    """Like a call, the far end answers once it has the whole message. Buffers are reused."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("fork").Process(target=_serve, args=(listener, size))
        server.start()
        connection = socket.create_connection(listener.getsockname())
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    request, reply = bytearray(b"x") * size, bytearray(size)

    def action() -> None:
        connection.sendall(request)
        connection.recv_into(reply, size, socket.MSG_WAITALL)

    with connection:
        yield action
    server.join()


def _serve(listener: socket.socket, size: int) -> None:
    connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    message = bytearray(size)
    while connection.recv_into(message, size, socket.MSG_WAITALL) == size:
        connection.sendall(message)
