"""Latches that all the processes of a forked job share, apart from gradwire."""

import itertools
import multiprocessing

from jobs import LIMIT

_semaphores = [multiprocessing.get_context("fork").Semaphore(0) for _ in range(16)]
_turns = itertools.cycle(range(len(_semaphores)))


class Latch:
    """Closed until someone opens it. Make it in the test or in its driver, and send it anywhere.

    Latches take the semaphores in turn, so a test has as many latches as there are of those.
    """

    def __init__(self):
        self._index = next(_turns)
        while _semaphores[self._index].acquire(block=False):
            pass  # an earlier job left it open

    def open(self):
        _semaphores[self._index].release()

    def wait(self, result=None):
        """Keeps its thread, and a handler's slot, until the latch is open."""
        assert _semaphores[self._index].acquire(timeout=LIMIT), "nobody opened the latch"
        self.open()
        return result
