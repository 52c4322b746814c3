"""A job on one machine stays closed to the others, whatever its master is called."""

import platform
import re
import socket

import pytest
from namespaces import MASTER

import procfs
from callees import echo
from worker_process import finish_all, join_all


def torchrun_on_one_node(processes):
    for each in processes:
        each.setenv(
            TORCHELASTIC_RESTART_COUNT=0, GROUP_WORLD_SIZE=1, LOCAL_WORLD_SIZE=len(processes)
        )
    return processes


def listening_hosts(process):
    return {each.host for each in procfs.listeners(process.pid)}


def is_refused(host, port):
    try:
        socket.create_connection((host, port)).close()
    except ConnectionRefusedError:
        return True
    return False


def test_under_torchrun_a_hostname_that_means_loopback_is_loopback(make_network, on_hosts):
    workers = torchrun_on_one_node(on_hosts(make_network(1), 0, 0))
    join_all(workers, init_method="tcp://node:29500", transport="tcp")
    assert [listening_hosts(each) for each in workers] == [{"127.0.1.1"}] * 2
    assert workers[1].call("w0", echo, 1) == 1


@pytest.mark.parametrize("method", [MASTER, "file://{}/store"])
def test_torchruns_only_node_needs_no_outside_address(make_network, on_hosts, tmp_path, method):
    network = make_network(1)
    (tmp_path / "hosts0").write_text(f"{network.address(0)} master\n")
    workers = torchrun_on_one_node(on_hosts(network, 0, 0))
    join_all(workers, init_method=method.format(tmp_path), transport="tcp")
    assert listening_hosts(workers[1]) == {"127.0.0.1"}
    assert workers[0].call("w1", echo, 1) == 1


@pytest.mark.skipif(
    [int(each) for each in re.findall(r"\d+", platform.release())[:2]] < [5, 7],
    reason="on this kernel only root can narrow a listener",
)
def test_without_a_launcher_it_closes_once_everyone_has_joined_from_there(make_network, on_hosts):
    network = make_network(2)
    *workers, neighbour = on_hosts(network, 0, 0, 1)
    join_all(workers, init_method="tcp://node:29500", transport="tcp")
    ports = [each.port for worker in workers for each in procfs.listeners(worker.pid)]
    assert len(ports) == 3
    assert [neighbour.run(is_refused, network.address(0), port) for port in ports] == [True] * 3
    assert workers[1].call("w0", echo, 1) == 1
    assert not workers[1].run(is_refused, "node", 29500)


def test_a_dynamic_group_stays_open_to_newcomers(make_network, on_hosts):
    w0, w1 = on_hosts(make_network(2), 0, 1)
    w0.join("w0", 0, init_method=MASTER)
    w1.join("w1", 1, init_method=MASTER)
    assert w1.call("w0", echo, 1) == 1


@pytest.mark.parametrize("launched", [slice(0, 1), slice(1, 3)], ids=["server", "trainers"])
def test_a_group_may_reach_beyond_what_torchrun_started(make_network, on_hosts, launched):
    workers = on_hosts(make_network(2), 0, 1, 1)
    torchrun_on_one_node(workers[launched])
    join_all(workers, init_method=MASTER, join_timeout=20)
    assert finish_all([each.begin_call("w0", echo, 1) for each in workers[1:]]) == [1, 1]
