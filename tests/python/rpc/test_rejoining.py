"""Leaving a job on one thread, while another joins the next."""

import threading

from gradwire import _worker, rpc
from jobs import LIMIT, eventually, free_url, run_processes


def join(name):
    rpc.init_rpc(name, None, 0, 1, rpc.Options(init_method=free_url()))


def test_a_slow_shutdown_does_not_forget_the_next_worker():
    started, released = threading.Event(), threading.Event()

    def linger():
        """Stopping waits for a function that is running."""
        started.set()
        released.wait(LIMIT)

    def body(_):
        rpc.define("linger", linger)
        join("first")
        rpc.remote("first", "linger")
        assert started.wait(LIMIT)
        slow = threading.Thread(target=rpc.shutdown, kwargs={"graceful": False})
        first = _worker.worker()
        slow.start()
        eventually(first.is_stopped)
        _worker.forget(first)  # as a `shutdown()` does that the other has cut short
        join("second")
        released.set()
        slow.join()
        assert rpc.get_worker_info().name == "second"
        rpc.shutdown()

    run_processes(1, body)
