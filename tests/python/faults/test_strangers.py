"""Without the key, nobody gets in, reads a link, or keeps a worker from working."""

import contextlib
import multiprocessing.reduction
import random
import select
import shutil
import socket
import ssl
import subprocess

import pytest
import torch

import procfs
from callees import echo
from gradwire import WorkerLost, rpc
from jobs import eventually
from worker_process import WAIT_LIMIT, WorkerState, join_all, shut_down

PENDING_HANDSHAKES = 128


def connect(process):
    return socket.create_connection(procfs.worker_address(process.pid), WAIT_LIMIT)


def read_to_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while part := connection.recv(4096):
            received += part
    return received


def send_socket(number):
    multiprocessing.reduction.sendfds(WorkerState.channel, [number])


@pytest.fixture
def borrow_socket():
    """Gives the test a copy of a socket of one of its processes, which inherit the channel."""
    ours, WorkerState.channel = socket.socketpair()

    def borrow(process, found):
        process.run(send_socket, found.number)
        return socket.socket(fileno=multiprocessing.reduction.recvfds(ours, 1)[0])

    with ours, WorkerState.channel:
        yield borrow


def test_a_client_without_the_key_is_refused(cluster):
    w0, w1 = cluster.job(2, transport="tcp")
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname = False
    client.verify_mode = ssl.CERT_NONE
    with connect(w1) as connection, pytest.raises((ssl.SSLError, ConnectionError)):
        client.wrap_socket(connection)
    assert w0.call("w1", echo, 1) == 1
    shut_down(w0, w1)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_server_with_a_certificate_but_no_key_is_refused(cluster, borrow_socket, tmp_path):
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=127.0.0.1 -keyout key -out cert"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(tmp_path / "cert", tmp_path / "key")

    w0, w1 = cluster.job(2, transport="tcp")
    with borrow_socket(w1, *procfs.listeners(w1.pid)) as listener:
        w1.kill()
        listener.settimeout(WAIT_LIMIT)
        w0.begin_call("w1", echo, 1)
        with listener.accept()[0] as connection, pytest.raises((ssl.SSLError, ConnectionError)):
            connection.settimeout(WAIT_LIMIT)
            server.wrap_socket(connection, server_side=True)
    with pytest.raises(WorkerLost, match="did not prove the key"):
        w0.finish()


def test_stray_bytes_get_no_answer_and_leave_the_worker_working(cluster):
    w0, w1 = cluster.job(2, transport="tcp")
    noise = random.Random(0)
    strays = [b"GET / HTTP/1.1\r\n\r\n", b"\0", b"\x16\x03\x01\xff\xff", b"\xff" * 4096]
    strays += [b"\x16\x03\x01\x01\x00\x01" + noise.randbytes(255) for _ in range(50)]
    for stray in strays:
        with connect(w1) as connection:
            connection.sendall(stray)
            with contextlib.suppress(OSError):  # it may have hung up already
                connection.shutdown(socket.SHUT_WR)
            assert read_to_end(connection) == b""
    for _ in range(50):
        connect(w1).close()
    assert w0.call("w1", echo, 1) == 1
    shut_down(w0, w1)


@pytest.mark.parametrize("opening", [b"", b"\x16"], ids=["silent", "stalled"])
def test_idle_connections_take_few_descriptors_and_keep_no_peer_out(cluster, opening):
    w0, w1 = cluster.job(2, transport="tcp")
    address = procfs.worker_address(w1.pid)
    before = len(procfs.descriptors(w1.pid))
    with contextlib.ExitStack() as connections:
        for _ in range(2 * PENDING_HANDSHAKES):
            connections.enter_context(socket.create_connection(address, WAIT_LIMIT)).sendall(
                opening
            )
        assert w0.call("w1", echo, 1) == 1
        assert len(procfs.descriptors(w1.pid)) <= before + PENDING_HANDSHAKES + 1
    eventually(lambda: len(procfs.descriptors(w1.pid)) == before + 1)
    shut_down(w0, w1)


@pytest.mark.parametrize("encrypt", [True, False])
def test_a_payload_is_readable_on_the_link_only_without_encryption(cluster, borrow_socket, encrypt):
    marker = b"nobody else should read this"
    w0, w1 = cluster.job(2, transport="tcp", encrypt=encrypt, failure_timeout=0)
    w0.call("w1", echo, 1)
    _, port = procfs.worker_address(w1.pid)
    (link,) = [s for s in procfs.tcp_sockets(w1.pid) if s.port == port and not s.listening]
    tap = borrow_socket(w1, link)
    w1.stop()
    tensor = torch.tensor(list(marker), dtype=torch.uint8)
    w0.begin_call("w1", len, (marker, tensor))
    with tap:
        assert select.select([tap], [], [], WAIT_LIMIT)[0]
        seen = tap.recv(1 << 16, socket.MSG_PEEK)
    w1.resume()
    assert w0.finish() == 2
    assert len(seen) > 2 * len(marker)
    assert seen.count(marker) == (0 if encrypt else 2)


@pytest.mark.parametrize("encrypt", [True, False])
def test_a_large_tensor_is_readable_on_stripes_only_without_encryption(
    cluster, borrow_socket, encrypt
):
    marker = b"nobody else should read this"
    w0, w1 = cluster.job(2, transport="tcp", encrypt=encrypt, failure_timeout=0)

    def send(count):
        data = torch.tensor(list(marker), dtype=torch.uint8).repeat(count)
        return rpc.rpc_sync("w1", len, (data,))

    def accepted():
        return [s for s in procfs.tcp_sockets(w1.pid) if s.port == port and not s.listening]

    _, port = procfs.worker_address(w1.pid)
    w0.run(send, 1)
    (link,) = accepted()
    w0.run(send, 2 << 20)  # large enough to wait for the stripes
    eventually(lambda: len(accepted()) > 1)
    with contextlib.ExitStack() as stack:
        stripes = [each for each in accepted() if each.number != link.number]
        taps = [stack.enter_context(borrow_socket(w1, each)) for each in stripes]
        w1.stop()
        w0.begin(send, 2 << 20)

        def peek():
            ready, _, _ = select.select(taps, [], [], 0)
            return max((tap.recv(1 << 16, socket.MSG_PEEK) for tap in ready), key=len, default=b"")

        eventually(lambda: len(peek()) > 1000)
        seen = peek()
    w1.resume()
    assert w0.finish() == len(marker) << 21
    assert (marker in seen) != encrypt


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_loopback_job_listens_only_on_loopback(cluster, host):
    workers = [each.setenv(GRADWIRE_INTERFACE=None) for each in cluster.spawn(2)]
    join_all(workers, init_method=f"tcp://{host}:{cluster.port}")
    listeners = [each for worker in workers for each in procfs.listeners(worker.pid)]
    assert [each.host for each in listeners] == ["127.0.0.1"] * 3
    assert cluster.port in [each.port for each in listeners]
