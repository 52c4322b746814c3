"""Times a forward pass, to learn how much work goes with each storage of a model."""

import collections
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from gradwire._split.inventory import Storage
from gradwire._torch.trees import tensors_in
from gradwire._worker import worker

# The first pass fills caches. Of the others, the shortest time counts.
_PASSES = 3


def measure(model: Module, storages: Iterable[Storage], sample: object) -> dict[Storage, float]:
    """Seconds, by the parameter that was used last. The model and the generator do not change."""
    by_tensor = {
        id(tensor): storage
        for storage in storages
        if storage.is_parameter
        for tensor in storage.tensors.values()
    }
    args = () if isinstance(sample, Mapping) else sample if isinstance(sample, tuple) else (sample,)
    kwargs = sample if isinstance(sample, Mapping) else {}
    modes = {module: module.training for module in model.modules()}
    timers = [_Timer(by_tensor) for _ in range(_PASSES)]
    try:
        model.eval()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            for timer in timers:
                with timer:
                    model(*args, **kwargs)
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    return {each: min(timer.seconds[each] for timer in timers[1:]) for each in by_tensor.values()}


class _Timer(TorchFunctionMode):
    def __init__(self, by_tensor: dict[int, Storage]) -> None:
        super().__init__()
        self.seconds = collections.defaultdict[Storage | None, float](float)
        self._by_tensor = by_tensor
        self._is_remote = any(each.owner for each in by_tensor.values())
        self._last: Storage | None = None

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        start = time.perf_counter()
        result = function(*args, **(kwargs or {}))
        if self._is_remote:
            worker().synchronize_tensors()
        elapsed = time.perf_counter() - start
        used = [self._by_tensor.get(id(each)) for each in tensors_in((args, kwargs))]
        if next(tensors_in(result), None) is not None:  # and not, say, a parameter's dtype
            self._last = max(filter(None, used), key=lambda each: each.size, default=self._last)
        self.seconds[self._last] += elapsed
        return result
