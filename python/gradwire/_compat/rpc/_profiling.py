"""The switches of PyTorch's agent for its own measurements, which gradwire does not take."""

import warnings
from typing import NoReturn


def enable_gil_profiling(flag: bool) -> None:
    if flag:
        warnings.warn("gradwire does not time waits for the GIL; see gradwire.trace", stacklevel=2)


class RemoteProfilerManager:
    """The class through which PyTorch names a call in the callee's profile."""

    @staticmethod
    def set_current_profiling_key(key: str) -> NoReturn:
        raise RuntimeError("gradwire brings no profile back from a callee; use gradwire.trace")
