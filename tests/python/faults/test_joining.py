"""The ways into a job, and the links that result."""

import datetime
import socket

import pytest
import torch.distributed as dist

import procfs
from callees import echo, link_kind
from gradwire import rpc
from worker_process import finish_all, host_store, join_all, shut_down


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def use_and_leave(w0, w1):
    assert w0.call("w1", rpc.get_worker_info) == rpc.WorkerInfo("w1", 1)
    assert w1.call("w0", rpc.get_worker_info) == rpc.WorkerInfo("w0", 0)
    shut_down(w0, w1)


@pytest.fixture(params=["tcp", "file"])
def init_method(request, cluster, tmp_path):
    return cluster.url if request.param == "tcp" else f"file://{tmp_path}/store"


def test_the_environment_gives_everything_but_the_name(cluster):
    workers = cluster.spawn(2)
    for rank, each in enumerate(workers):
        each.setenv(MASTER_ADDR="localhost", MASTER_PORT=cluster.port, RANK=rank, WORLD_SIZE=2)
        each.begin(rpc.init_rpc, f"w{rank}")
    finish_all(workers)
    use_and_leave(*workers)


def test_the_url_can_give_the_rank_and_the_world_size(cluster):
    workers = cluster.spawn(2)
    for rank, each in enumerate(workers):
        each.begin_join(f"w{rank}", -1, init_method=f"{cluster.url}?rank={rank}&world_size=2")
    finish_all(workers)
    use_and_leave(*workers)


@pytest.mark.skipif(not has_ipv6_loopback(), reason="this machine has no ::1")
def test_a_job_runs_over_ipv6(cluster):
    workers = cluster.job(2, init_method=f"tcp://[::1]:{cluster.port}", transport="tcp")
    assert {each.host for each in procfs.listeners(workers[0].pid)} == {"::1"}
    use_and_leave(*workers)


def test_workers_join_again_at_once_after_a_shutdown(cluster, init_method):
    def join_and_leave(rank):
        options = rpc.Options(init_method=init_method)
        answers = []
        for number in range(5):
            rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
            answers.append(rpc.rpc_sync(f"w{1 - rank}", echo, (number,)))
            rpc.shutdown()
        return answers

    workers = [each.begin(join_and_leave, rank) for rank, each in enumerate(cluster.spawn(2))]
    assert finish_all(workers) == [[0, 1, 2, 3, 4]] * 2


def test_workers_join_again_at_once_after_a_failed_start(cluster, init_method):
    workers = cluster.spawn(2)
    for rank, each in enumerate(workers):
        each.begin_join("duplicate", rank, 2, init_method=init_method)
        each.begin_join(f"w{rank}", rank, 2, init_method=init_method)
    for each in workers:
        with pytest.raises(RuntimeError, match="not unique"):
            each.finish()
    finish_all(workers)
    use_and_leave(*workers)


def test_a_file_serves_again_after_a_start_that_timed_out(cluster, tmp_path):
    workers, init_method = cluster.spawn(2), f"file://{tmp_path}/store"
    with pytest.raises(RuntimeError, match="rank 1 never came"):
        workers[0].join("w0", 0, 2, init_method=init_method, join_timeout=0.1)
    use_and_leave(*join_all(workers, init_method=init_method))


def test_a_worker_that_finds_the_store_of_the_last_job_waits_for_the_next(cluster):
    w0, w1 = cluster.job(2)
    w1.run(rpc.shutdown, graceful=False)
    w1.begin_join("w1", 1, 2)
    cluster.await_records(3)
    w0.run(rpc.shutdown, graceful=False)
    w0.join("w0", 0, 2)
    w1.finish()
    use_and_leave(w0, w1)


def test_a_process_group_shares_the_port_of_the_store(cluster):
    workers = cluster.job(2)
    url, timeout = cluster.url, datetime.timedelta(seconds=60)
    for rank, each in enumerate(workers):
        each.begin(dist.init_process_group, "gloo", url, timeout, world_size=2, rank=rank)
    finish_all(workers)
    use_and_leave(*workers)
    finish_all([each.begin(dist.barrier) for each in workers])


def test_a_restarted_job_ignores_what_the_last_attempt_left_in_the_launchers_store(cluster):
    cluster.process().run(host_store, cluster.port)
    first_attempt = cluster.process().begin_join("w0", 0, 2)
    cluster.await_records(1)
    first_attempt.kill()
    use_and_leave(
        *join_all([each.setenv(TORCHELASTIC_RESTART_COUNT=1) for each in cluster.spawn(2)])
    )


def test_a_store_that_is_there_already_is_used(cluster):
    cluster.process().run(host_store, cluster.port)
    workers = cluster.spawn(2)
    for _ in range(2):
        use_and_leave(*join_all(workers))


def test_joining_twice_is_refused(cluster):
    (w0,) = cluster.job(1)
    with pytest.raises(RuntimeError, match="already initialized"):
        w0.join("again", 0, 1)
    assert w0.call("w0", echo, 1) == 1


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        ({}, {}, "shm"),
        ({"transport": "tcp"}, {}, "tls"),
        ({}, {"transport": "tcp"}, "tls"),
        ({"transport": "tcp", "encrypt": False}, {}, "tls"),
        ({"transport": "tcp"}, {"encrypt": False}, "tls"),
        ({"transport": "tcp", "encrypt": False}, {"encrypt": False}, "tcp"),
    ],
)
def test_a_link_opens_on_first_use_and_is_of_the_kind_that_both_allow(cluster, first, second, kind):
    w0, w1 = cluster.spawn(2)
    finish_all([w0.begin_join("w0", 0, 2, **first), w1.begin_join("w1", 1, 2, **second)])
    assert w0.run(link_kind, "w1") == ""
    assert w0.call("w1", link_kind, "w0") == kind
    assert w0.run(link_kind, "w1") == kind
