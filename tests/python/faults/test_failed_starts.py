"""A start that fails says what is wrong."""

import os
import signal
import socket
import struct

import pytest
import torch.distributed as dist

from callees import echo
from worker_process import WorkerProcess, join_log


def all_fail(processes, message):
    for each in processes:
        with pytest.raises(RuntimeError, match=message):
            each.finish()


@pytest.mark.parametrize(
    ("init_method", "message"),
    [
        ("", "must be env://, tcp://HOST:PORT or file://PATH"),
        ("udp://127.0.0.1:1", "must be env://.* but is 'udp://127.0.0.1:1'"),
        ("tcp://127.0.0.1", "must be env://"),
        ("tcp://:29500", "must be env://"),
        ("file://", "must be env://"),
        ("tcp://127.0.0.1:http", "port .* must be a whole number, but is 'http'"),
        ("tcp://127.0.0.1:0", "must be 1 to 65535, not 0"),
        ("tcp://127.0.0.1:65536", "must be 1 to 65535, not 65536"),
        ("env://", "MASTER_ADDR expected, but not set"),
        ("file://{folder}/missing/store", "cannot open the file .*missing/store.*No such file"),
    ],
)
def test_a_bad_init_method_is_named(cluster, tmp_path, init_method, message):
    w0 = cluster.process()
    with pytest.raises(RuntimeError, match=message):
        w0.join("w0", 0, 1, init_method=init_method.format(folder=tmp_path))
    assert w0.join("w0", 0, 1).call("w0", echo, 1) == 1


@pytest.mark.parametrize(
    ("name", "rank", "world_size", "message"),
    [
        ("w", 2, 2, "the rank must be 0 to 1, not 2"),
        ("w", -2, 2, "the rank must be 0 to 1, not -2"),
        ("w", -1, 2, "RANK expected, but not set"),
        ("w", 0, 0, "the world size must be 1 to"),
        ("a b", 0, 1, "Worker name must match .* 'a b'"),
        ("", 0, 1, "must be non-empty"),
        ("w" * 128, 0, 1, "shorter than 128"),
    ],
)
def test_a_bad_name_rank_or_size_is_named(cluster, name, rank, world_size, message):
    with pytest.raises(RuntimeError, match=message):
        cluster.process().join(name, rank, world_size)


def test_everyone_learns_which_ranks_never_came(cluster):
    w0, w2 = cluster.spawn(2)
    w0.begin_join("w0", 0, 4)
    cluster.await_records(1)
    w2.begin_join("w2", 2, 4, join_timeout=0.2)
    all_fail([w0, w2], "ranks 1, 3 never came within 200 ms")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (("w0", 1, 2), "the name 'w0' is not unique: ranks 0 and 1"),
        (("w1", 0, 2), "the rank 0 is not unique: workers 'w0' and 'w1'"),
        (("w1", 1, 3), "'w0' has world size 2, but worker 'w1' has 3"),
    ],
)
def test_both_sides_of_a_conflict_are_told(cluster, second, message):
    w0, w1 = cluster.spawn(2)
    w0.begin_join("w0", 0, 2)
    cluster.await_records(1)
    all_fail([w0, w1.begin_join(*second)], message)


def test_a_worker_without_a_world_size_cannot_join_a_fixed_group(cluster):
    cluster.job(1)
    with pytest.raises(RuntimeError, match="Give a world size to every worker or to none"):
        cluster.process().join("w1", 1)


def test_another_protocol_version_is_named(cluster, tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), -1)
    store.set(join_log(), struct.pack("<III", 999, 0, 0))
    with pytest.raises(RuntimeError, match="speaks protocol version 999"):
        cluster.process().join("w0", 0, 2, init_method=f"file://{tmp_path}/store")


def test_a_store_that_cannot_be_reached_is_named(cluster):
    with pytest.raises(RuntimeError, match=f"127.0.0.1 port {cluster.port} cannot be reached"):
        cluster.process().join("w1", 1, 2, join_timeout=0.2)


@pytest.mark.parametrize(
    ("fault", "join_timeout", "message"),
    [
        (WorkerProcess.kill, 10, "store at 127.0.0.1 port {}"),
        (WorkerProcess.stop, 5, "port {} has stopped answering"),
    ],
    ids=["dies", "falls silent"],
)
def test_a_store_whose_host_is_lost_meanwhile_is_named(cluster, fault, join_timeout, message):
    w0, w1 = cluster.spawn(2)
    w0.begin_join("w0", 0, 3)
    cluster.await_records(1)
    w1.begin_join("w1", 1, 3, join_timeout=join_timeout)
    cluster.await_records(2)
    fault(w0)
    all_fail([w1], message.format(cluster.port))


def test_a_port_that_another_program_has_taken_is_named(cluster):
    w0 = cluster.process()
    with socket.create_server(("127.0.0.1", cluster.port)):
        with pytest.raises(RuntimeError, match=f"port {cluster.port} does not answer as a store"):
            w0.join("w0", 0, 1, join_timeout=0.2)


def test_an_unknown_interface_is_named(cluster, tmp_path):
    w0 = cluster.process().setenv(GRADWIRE_INTERFACE="nothing0")
    with pytest.raises(RuntimeError, match="no network interface 'nothing0'"):
        w0.join("w0", 0, 1, init_method=f"file://{tmp_path}/store")


def test_ctrl_c_ends_the_wait_and_tells_the_others(cluster):
    w0, w1 = cluster.spawn(2)
    w1.run(signal.signal, signal.SIGINT, signal.default_int_handler)
    w0.begin_join("w0", 0, 3)
    w1.begin_join("w1", 1, 3)
    cluster.await_records(2)
    os.kill(w1.pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        w1.finish()
    all_fail([w0], "worker 'w1' gave up: it was interrupted")
