"""The exceptions that gradwire itself raises, besides plain RuntimeErrors."""

from gradwire import _rank_events


class WorkerError(RuntimeError):
    """An error that concerns the worker named `worker`."""

    def __init__(self, message: str, worker: str = "") -> None:
        super().__init__(message)
        self.worker = worker


class CallTimeout(WorkerError):
    """No answer came in time. The function may still run, once."""

    __module__ = "gradwire"


class WorkerLost(WorkerError):
    """A worker died, left or cannot be reached. Its values are gone, and retrying cannot help."""

    __module__ = "gradwire"

    def __init__(self, message: str, worker: str = "") -> None:
        super().__init__(message, worker)
        _rank_events.report(_rank_events.SAW_LOSS)


class RemoteTraceback(Exception):
    """The cause of an exception from another worker or thread: where it was raised."""
