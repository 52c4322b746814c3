"""Which address a worker gives, on hosts whose names and first interfaces mislead."""

import contextlib
import itertools
import logging
import socket
import threading

import pytest
from namespaces import MASTER

import procfs
from callees import echo, link_kind
from gradwire import WorkerLost
from jobs import eventually
from worker_process import finish_all, join_all, shut_down


def address_of(process):
    return procfs.worker_address(process.pid)[0]


def kinds_of_links(workers):
    """Higher ranks dial lower ones."""
    pairs = itertools.combinations(range(len(workers)), 2)
    return {(a, b): workers[b].call(f"w{a}", link_kind, f"w{b}") for a, b in pairs}


@pytest.mark.parametrize("ipv6", [False, True])
def test_hosts_of_one_name_that_resolves_to_loopback_reach_each_other(make_network, on_hosts, ipv6):
    network = make_network(3, ipv6=ipv6)
    workers = join_all(on_hosts(network, 0, 0, 1, 1, 2), init_method=MASTER)
    kinds = kinds_of_links(workers)
    assert {pair for pair, kind in kinds.items() if kind == "shm"} == {(0, 1), (2, 3)}
    assert set(kinds.values()) == {"shm", "tls"}
    assert [address_of(each) for each in workers[2:]] == [network.address(n) for n in (1, 1, 2)]
    shut_down(*workers)


@pytest.mark.parametrize("ipv6", [False, True])
def test_a_numeric_master_address_is_also_the_address_of_its_host(make_network, on_hosts, ipv6):
    network = make_network(2, ipv6=ipv6)
    url = f"tcp://[{network.address(0)}]:29500"
    workers = join_all(on_hosts(network, 0, 0, 1), init_method=url)
    assert address_of(workers[1]) == network.address(0)
    assert kinds_of_links(workers) == {(0, 1): "shm", (0, 2): "tls", (1, 2): "tls"}


def test_the_masters_name_may_mean_a_dead_end_on_its_own_host(make_network, on_hosts, tmp_path):
    network = make_network(2)
    (tmp_path / "hosts0").write_text("172.17.0.1 master\n")
    workers = join_all(on_hosts(network, 0, 1), init_method=MASTER)
    assert kinds_of_links(workers) == {(0, 1): "tls"}


def test_of_the_masters_addresses_one_with_a_route_counts(make_network, on_hosts, tmp_path):
    network = make_network(2, ipv6=True)
    (tmp_path / "hosts1").write_text(f"10.1.1.1 master\n{network.address(0)} master\n")
    workers = join_all(on_hosts(network, 0, 1), init_method=MASTER)
    assert address_of(workers[1]) == network.address(1)


def test_torchruns_first_node_may_call_the_master_localhost(make_network, on_hosts):
    workers = on_hosts(make_network(2), 0, 1)
    for rank, (each, master) in enumerate(zip(workers, ["localhost", "master"], strict=True)):
        each.setenv(TORCHELASTIC_RESTART_COUNT=0, GROUP_WORLD_SIZE=2, WORLD_SIZE=2)
        each.begin_join(f"w{rank}", rank, 2, init_method=f"tcp://{master}:29500")
    finish_all(workers)
    assert kinds_of_links(workers) == {(0, 1): "tls"}


@pytest.mark.parametrize("ipv6", [False, True])
@pytest.mark.parametrize(
    "variables",
    [{"TP_SOCKET_IFNAME": "eth1"}, {"GRADWIRE_INTERFACE": "eth1", "TP_SOCKET_IFNAME": "side0"}],
)
def test_a_variable_chooses_another_network(make_network, on_hosts, variables, ipv6):
    network = make_network(2, ipv6=ipv6, second_network=True)
    workers = [each.setenv(**variables) for each in on_hosts(network, 0, 1)]
    join_all(workers, init_method=MASTER)
    assert address_of(workers[1]) == network.address(1, network=1)
    network.cut(0)
    assert workers[1].call("w0", echo, 1) == 1


def test_a_file_takes_the_default_route_or_the_address_that_is_given(
    make_network, on_hosts, tmp_path
):
    network = make_network(2)
    network.hosts[0].ip("route replace default dev eth0")
    workers = on_hosts(network, 0, 1)
    workers[1].setenv(GRADWIRE_INTERFACE=network.address(1))
    join_all(workers, init_method=f"file://{tmp_path}/store")
    assert [address_of(each) for each in workers] == [network.address(0), network.address(1)]


def test_a_wrong_address_is_named_when_a_call_fails(make_network, on_hosts):
    w0, w1 = on_hosts(make_network(2), 0, 1)
    join_all([w0, w1.setenv(GRADWIRE_INTERFACE="side0")], init_method=MASTER, failure_timeout=1)
    with pytest.raises(WorkerLost, match=r"'w1'.*cannot be reached at 172\.17\.1\.1 port"):
        w0.call("w1", echo, 1)


@pytest.mark.parametrize(
    ("master", "interface", "message"),
    [
        ("10.1.1.1", None, "this host has no route to the master at 10.1.1.1"),
        ("node", None, "Here it means this very host, 127.0.1.1"),
        ("master", "ib0", "GRADWIRE_INTERFACE .* 'ib0' .* This host has: lo .* eth0 fd77:1::2"),
    ],
)
def test_a_start_that_cannot_work_says_why(make_network, on_hosts, master, interface, message):
    (w1,) = on_hosts(make_network(2, ipv6=True), 1)
    w1.setenv(GRADWIRE_INTERFACE=interface)
    with pytest.raises(RuntimeError, match=message):
        w1.join("w1", 1, 2, init_method=f"tcp://{master}:29500", join_timeout=0.1)


def test_a_masters_name_may_resolve_late(make_network, on_hosts, tmp_path):
    network = make_network(2)
    (tmp_path / "hosts1").write_text("")
    w0, w1 = on_hosts(network, 0, 1)
    with pytest.raises(RuntimeError, match="cannot resolve the host 'master'"):
        w1.join("w1", 1, 2, init_method=MASTER, join_timeout=0.2)

    def publish_at_the_first_warning():
        handler = logging.Handler()
        handler.emit = lambda _: (tmp_path / "hosts1").write_text(f"{address} master\n")
        logging.getLogger("gradwire").addHandler(handler)

    address = network.address(0)
    w1.run(publish_at_the_first_warning)
    assert kinds_of_links(join_all([w0, w1], init_method=MASTER)) == {(0, 1): "tls"}


def test_rank_zero_on_localhost_names_the_cause_and_an_interface_mends_it(make_network, on_hosts):
    w0, w1 = on_hosts(make_network(2), 0, 1)
    w0.setenv(MASTER_ADDR="localhost", MASTER_PORT=29500)
    w1.setenv(MASTER_ADDR="master", MASTER_PORT=29500)
    with pytest.raises(RuntimeError, match=r"listens only on loopback.*GRADWIRE_INTERFACE"):
        w0.join("w0", 0, 2, init_method="env://", join_timeout=0.1)
    workers = join_all([w0.setenv(GRADWIRE_INTERFACE="eth0"), w1], init_method="env://")
    assert kinds_of_links(workers) == {(0, 1): "tls"}


def forward_one_port(listen, target):
    """As a Service of Kubernetes does."""

    def pump(source, sink):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def accept(server):
        while client := server.accept()[0]:
            with contextlib.suppress(OSError):
                behind = socket.create_connection(target)
                for ends in ((client, behind), (behind, client)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, args=(socket.create_server(listen),), daemon=True).start()


def test_the_masters_name_may_be_a_service_that_forwards_only_the_store(
    make_network, on_hosts, tmp_path
):
    network = make_network(3)
    (tmp_path / "hosts0").write_text(f"{network.address(0)} master\n")
    (tmp_path / "hosts1").write_text(f"{network.address(2)} master\n")
    w0, w1, service = on_hosts(network, 0, 1, 2)
    service.run(forward_one_port, (network.address(2), 29500), (network.address(0), 29500))
    w0.begin_join("w0", 0, 2, init_method=MASTER)
    eventually(lambda: any(each.port == 29500 for each in procfs.listeners(w0.pid)))
    finish_all([w1.begin_join("w1", 1, 2, init_method=MASTER), w0])
    network.cut(2)  # other ports of a Service do not even refuse
    assert kinds_of_links([w0, w1]) == {(0, 1): "tls"}
    w0.kill()
    with pytest.raises(WorkerLost, match="ended without shutdown"):
        w1.call("w0", int)
