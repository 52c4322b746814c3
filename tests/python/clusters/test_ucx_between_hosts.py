"""UCX between hosts that are network namespaces."""

import subprocess
import time
from pathlib import Path

import pytest
from namespaces import MASTER

import procfs
from callees import echoes_a_large_tensor, link_kind
from gradwire import WorkerLost
from jobs import eventually
from ucx_jobs import await_ucx, use_ucx
from worker_process import finish_all, join_all, shut_down

LARGE = 1 << 20  # floats


def await_carrier():
    """UCX ignores an interface until the kernel reports it as running, up to a second late."""
    eventually(lambda: Path("/sys/class/net/eth0/operstate").read_text() == "up\n")


@pytest.fixture
def join_two_hosts(make_network, on_hosts, monkeypatch):
    def join(ucx_transport="tcp", ipv6=False, **options):
        use_ucx(monkeypatch, ucx_transport)
        network = make_network(2, ipv6=ipv6)
        try:
            for host in network.hosts:
                host.run("mount", "-t", "sysfs", "sysfs", "/sys")
        except subprocess.CalledProcessError:
            pytest.skip("a namespace cannot mount its own /sys here, where UCX finds interfaces")
        w0, w1 = on_hosts(network, 0, 1)
        finish_all([worker.begin(await_carrier) for worker in (w0, w1)])
        w0.setenv(GRADWIRE_INTERFACE="eth0")
        join_all([w0, w1], init_method=MASTER, ucx=True, encrypt=False, **options)
        w0.run(await_ucx, "w1")
        w1.run(await_ucx, "w0")
        return network, w0, w1

    return join


@pytest.mark.parametrize("ipv6", [False, True])
def test_ucx_listens_only_at_the_workers_address(join_two_hosts, ipv6):
    network, w0, w1 = join_two_hosts(ipv6=ipv6)
    assert w0.run(echoes_a_large_tensor, "w1", LARGE)
    assert [each.host for each in procfs.listeners(w1.pid)] == [network.address(1)] * 2
    shut_down(w0, w1)


def test_shared_memory_works_between_containers_though_ucx_cannot_wake_them(join_two_hosts):
    _, w0, w1 = join_two_hosts("shm")
    for _ in range(10):
        assert w0.run(echoes_a_large_tensor, "w1", LARGE)
    assert w0.run(link_kind, "w1") == "tcp+ucx"
    shut_down(w0, w1)


def test_a_short_outage_only_delays_a_transfer(join_two_hosts):
    network, w0, w1 = join_two_hosts()
    network.cut(1)
    w0.begin(echoes_a_large_tensor, "w1", LARGE)
    time.sleep(1)  # the fault itself
    assert w0.is_busy()
    network.mend(1)
    assert w0.finish()
    assert w0.run(link_kind, "w1") == "tcp+ucx"
    shut_down(w0, w1)


def test_a_partition_in_mid_transfer_loses_the_other_side(join_two_hosts):
    network, w0, w1 = join_two_hosts(failure_timeout=3)
    network.cut(1)
    w0.begin(echoes_a_large_tensor, "w1", LARGE)
    w1.begin(echoes_a_large_tensor, "w0", LARGE)
    for worker, other in [(w0, "w1"), (w1, "w0")]:
        with pytest.raises(WorkerLost, match=other):
            worker.finish()
    shut_down(w0, w1)
