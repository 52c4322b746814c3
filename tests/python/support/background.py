"""Work that goes on beside a test."""

import contextlib
import threading


@contextlib.contextmanager
def in_background(work):
    """Runs `work(done)` on a thread. The block's end sets that event, and waits for the thread."""
    done = threading.Event()
    thread = threading.Thread(target=work, args=(done,))
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
