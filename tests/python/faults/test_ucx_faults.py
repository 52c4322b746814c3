"""With UCX, a lost peer is still an exception, and a failure of UCX a warning."""

import ctypes
import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch

import procfs
from callees import die, echo, echoes_a_large_tensor, link_kind
from gradwire import WorkerLost, rpc
from jobs import eventually, free_url, run_processes
from ucx_jobs import OPTIONS, await_ucx, collect_warnings, collected_warnings, use_ucx
from worker_process import WorkerState, await_block, block, finish_all, join_all, shut_down

LARGE = 1 << 18
HUGE = 1 << 23  # floats: more than the sockets hold

arrived = []


@pytest.fixture
def ucx_tcp(monkeypatch):
    use_ucx(monkeypatch, "tcp")


def spawn(cluster, count):
    workers = cluster.spawn(count)
    finish_all([worker.begin(collect_warnings) for worker in workers])
    return workers


def connected_job(cluster, count, **options):
    """UCX is up between w0 and each of the others."""
    w0, *others = join_all(spawn(cluster, count), **OPTIONS, **options)
    for rank, other in enumerate(others, 1):
        w0.run(await_ucx, f"w{rank}")
        other.run(await_ucx, "w0")
    return w0, *others


def note(tensor):
    arrived.append(torch.equal(tensor, torch.arange(HUGE, dtype=torch.float32)))


def start_huge_call(name):
    WorkerState.call = rpc.rpc_async(name, note, (torch.arange(HUGE, dtype=torch.float32),))


def notes():
    return arrived


def await_call():
    WorkerState.call.wait()


def test_the_death_of_a_receiver_in_mid_transfer_fails_the_call(cluster, ucx):
    w0, w1, w2 = connected_job(cluster, 3)
    w1.stop()
    w0.run(start_huge_call, "w1")
    assert w0.run(echoes_a_large_tensor, "w2")
    w1.kill()
    with pytest.raises(WorkerLost, match="w1"):
        w0.run(await_call)
    assert w0.run(echoes_a_large_tensor, "w2")
    shut_down(w0, w2)


def test_the_death_of_a_sender_in_mid_transfer_delivers_nothing(cluster, ucx):
    w0, w1, w2 = connected_job(cluster, 3)
    w0.run(lambda: setattr(WorkerState, "call", rpc.rpc_async("w1", block)))
    w1.run(await_block)
    w0.stop()
    w1.run(start_huge_call, "w0")
    w1.stop()
    w0.resume()
    assert w0.run(echoes_a_large_tensor, "w2")
    w1.kill()
    with pytest.raises(WorkerLost, match="w1"):
        w0.run(await_call)
    assert w0.run(echoes_a_large_tensor, "w2")
    assert w0.run(notes) == []
    shut_down(w0, w2)


def die_at(count, tensor):
    arrived.append(None)
    if len(arrived) == count:
        die()
    return tensor


def test_a_death_amid_transfers_both_ways_leaves_each_call_right_or_failed(cluster, ucx):
    def stream():
        tensors = [torch.full((4 * LARGE,), float(number)) for number in range(16)]
        calls = [rpc.rpc_async("w1", die_at, (6, tensor)) for tensor in tensors]
        outcomes = set()
        for tensor, call in zip(tensors, calls, strict=True):
            try:
                outcomes.add("right" if torch.equal(call.wait(), tensor) else "wrong")
            except WorkerLost:
                outcomes.add("lost")
        return outcomes

    w0, _, w2 = connected_job(cluster, 3)
    assert w0.run(stream) - {"right"} == {"lost"}
    assert w0.run(echoes_a_large_tensor, "w2")
    shut_down(w0, w2)


def test_a_transfer_to_a_stopped_worker_ends_when_it_resumes(cluster, ucx):
    w0, w1 = connected_job(cluster, 2)
    w1.stop()
    w0.run(start_huge_call, "w1")
    w1.resume()
    w0.run(await_call)
    assert w1.run(notes) == [True]
    shut_down(w0, w1)
    assert w0.run(collected_warnings) == w1.run(collected_warnings) == []


def test_a_worker_that_was_given_up_gets_nothing_from_memory_that_is_in_use_again(cluster, ucx):
    w0, w1, _ = connected_job(cluster, 3, failure_timeout=3)
    w1.stop()
    w0.run(start_huge_call, "w1")
    with pytest.raises(WorkerLost, match="w1"):
        w0.run(await_call)
    assert w0.run(echoes_a_large_tensor, "w2", HUGE)
    w1.resume()
    with pytest.raises(WorkerLost, match="w0"):
        w1.call("w0", block)
    assert w1.run(notes) == []


def ucx_threads(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [t for t in tasks if (t / "comm").read_text().strip() in ("gradwire-ucx", "async")]


def await_sleep(worker):
    """Until UCX's threads have not been scheduled for 50 ms, which no polling thread achieves."""

    def turns():
        statuses = "".join((each / "status").read_text() for each in ucx_threads(worker.pid))
        return re.findall(r"State:\s(.)", statuses), re.findall(r"switches:\s(\d+)", statuses)

    def slept():
        before = turns()
        time.sleep(0.05)
        return set(before[0]) == {"S"} and turns() == before

    eventually(slept)


def resident_bytes(worker):
    return int(Path(f"/proc/{worker.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_a_receiver_that_dies_with_a_full_queue_costs_no_memory_and_no_cpu(cluster, ucx):
    def flood():
        tensor = torch.ones(1 << 17)
        WorkerState.calls = [rpc.rpc_async("w1", echo, (tensor,)) for _ in range(200)]

    def all_are_lost():
        for call in WorkerState.calls:
            with pytest.raises(WorkerLost):
                call.wait()

    w0, w1, w2 = connected_job(cluster, 3)
    before = resident_bytes(w0)
    w1.stop()
    w0.run(flood)
    assert resident_bytes(w0) > before + (90 << 20)
    w1.kill()
    w0.run(all_are_lost)
    eventually(lambda: resident_bytes(w0) < before + (50 << 20))
    await_sleep(w0)
    assert w0.run(echoes_a_large_tensor, "w2", HUGE)
    shut_down(w0, w2)


def test_the_queues_for_a_peer_on_this_machine_end_with_it(cluster, monkeypatch):
    def queues(worker):
        descriptors = "".join(procfs.descriptors(worker.pid).values())
        return descriptors.count("ucx_shm"), procfs.mappings(worker.pid).count("ucx_shm")

    use_ucx(monkeypatch, "shm")
    (alone,) = connected_job(cluster, 1)
    w0, *others = connected_job(cluster, 3)
    assert queues(w0) > queues(alone)
    for other in others:
        other.kill()
    eventually(lambda: queues(w0) == queues(alone), lambda: (queues(w0), queues(alone)))
    shut_down(w0)
    shut_down(alone)


def test_two_threads_serve_all_peers_and_sleep_when_idle_and_end_with_the_worker(cluster, ucx):
    w0, *others = connected_job(cluster, 4)
    assert all(w0.run(echoes_a_large_tensor, f"w{rank}") for rank in (1, 2, 3))
    assert len(ucx_threads(w0.pid)) == 2
    await_sleep(w0)
    shut_down(w0, *others)
    eventually(lambda: ucx_threads(w0.pid) == [])
    assert procfs.tcp_sockets(w0.pid) == []
    join_all([w0, *others], **OPTIONS)
    w0.run(await_ucx, "w1")
    assert w0.run(echoes_a_large_tensor, "w1")


def test_jobs_that_end_while_ucx_is_still_connecting_end_cleanly(ucx, tmp_path):
    def short_jobs(rank):
        for number in range(30):
            options = rpc.Options(init_method=f"file://{tmp_path}/{number}", **OPTIONS)
            rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
            assert rpc.rpc_sync(f"w{1 - rank}", echo, (number,)) == number
            rpc.shutdown()

    run_processes(2, short_jobs)


def test_a_forked_child_does_without_ucx_and_leaves_its_parents_alone(cluster, ucx):
    def child(rank):
        assert torch.equal(WorkerState.tensor, torch.ones(LARGE))
        options = rpc.Options(init_method=free_url(), **OPTIONS)
        rpc.init_rpc("child", rank=rank, world_size=1, rpc_backend_options=options)
        rpc.shutdown()
        (warning,) = collected_warnings()
        assert "forked from one that was using UCX" in warning

    w0, w1 = connected_job(cluster, 2)
    w0.run(lambda: setattr(WorkerState, "tensor", rpc.rpc_sync("w1", torch.ones, (LARGE,))))
    w0.run(run_processes, 1, child)
    assert w0.run(echoes_a_large_tensor, "w1")
    shut_down(w0, w1)


def test_ucx_is_refused_with_encryption(cluster):
    with pytest.raises(RuntimeError, match="ucx needs encrypt=False"):
        cluster.process().join("w0", 0, 1, ucx=True)
    with pytest.raises(TypeError, match="ucx must be True or False"):
        rpc.Options(ucx="yes")


def test_a_worker_whose_ucx_cannot_start_says_why_and_so_does_its_peer(cluster, ucx_tcp):
    w0, w1 = spawn(cluster, 2)
    join_all([w0, w1.setenv(UCX_TLS="no_such_transport")], **OPTIONS)
    (warning,) = w1.run(collected_warnings)
    assert "UCX cannot start" in warning
    assert "no_such_transport" in warning
    assert w0.run(echoes_a_large_tensor, "w1")
    eventually(lambda: w0.run(collected_warnings))
    (warning,) = w0.run(collected_warnings)
    assert "that worker does not use UCX" in warning
    shut_down(w0, w1)


def test_workers_with_no_transport_in_common_say_so_and_use_their_link(cluster, ucx_tcp):
    w0, w1 = spawn(cluster, 2)
    join_all([w0, w1.setenv(UCX_TLS="posix")], **OPTIONS)
    assert w0.run(echoes_a_large_tensor, "w1")
    for worker in (w0, w1):
        eventually(lambda worker=worker: worker.run(collected_warnings))
        (warning,) = worker.run(collected_warnings)
        assert "take the ordinary link instead of UCX" in warning
        assert "unreachable" in warning
    assert w0.run(link_kind, "w1") == "tcp"
    shut_down(w0, w1)


def test_ucx_is_not_loaded_unless_it_is_asked_for(cluster):
    w0, w1 = cluster.job(2, transport="tcp", encrypt=False)
    assert w0.run(echoes_a_large_tensor, "w1")
    assert "/libuc" not in procfs.mappings(w0.pid)
    shut_down(w0, w1)


def test_loading_ucx_leaves_signal_handlers_mmap_and_the_environment_alone(cluster, ucx_tcp):
    def state():
        libc = ctypes.CDLL(None)
        caught = re.findall("SigCgt.*", Path("/proc/self/status").read_text())
        code = ctypes.string_at(ctypes.cast(libc.mmap, ctypes.c_void_p), 16)
        return caught, code, libc.getenv(b"UCX_MEM_EVENTS")

    def reset_handlers():
        for number in (signal.SIGHUP, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL):
            signal.signal(number, signal.SIG_DFL)

    worker = cluster.process().join("w0", 0, 1)  # libc takes a signal with its first thread
    shut_down(worker)
    worker.run(reset_handlers)
    before = worker.run(state)
    worker.join("w0", 0, 1, **OPTIONS)
    assert "/libucp" in procfs.mappings(worker.pid)
    assert worker.run(state) == before


@pytest.mark.parametrize(("transports", "ports"), [(None, 1), ("tcp", 2), ("all", 3)])
def test_ucx_listens_only_if_told_to_and_only_on_loopback(cluster, ucx_tcp, transports, ports):
    workers = [w.setenv(UCX_TLS=transports, UCX_NET_DEVICES="all") for w in spawn(cluster, 2)]
    w0, w1 = join_all(workers, **OPTIONS)
    w0.run(await_ucx, "w1")
    assert [each.host for each in procfs.listeners(w1.pid)] == ["127.0.0.1"] * ports
    assert w1.run(collected_warnings) == []
    shut_down(w0, w1)
