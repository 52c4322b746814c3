"""Which optimizer the owners run: the user's class, or on a C++ worker its libtorch equivalent."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradwire.optim._groups import Group

_ALGORITHMS = ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop")


class OptimizerSpec(NamedTuple):
    """The user's optimizer class or factory, with its arguments."""

    factory: Callable[..., torch.optim.Optimizer]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def build(self, groups: list[Group]) -> torch.optim.Optimizer:
        # Not every optimizer takes groups.
        bare = len(groups) == 1 and len(groups[0]) == 1
        return self.factory(
            list(groups[0]["params"]) if bare else groups, *self.args, **self.kwargs
        )


class LibtorchTranslator:
    """Translates an OptimizerSpec for C++ owners. `owner` is a worker's name, for errors."""

    def __init__(self, spec: OptimizerSpec) -> None:
        self.spec = spec

    def algorithm(self, owner: str) -> str:
        kind = type(self._sample)
        if not any(kind is getattr(torch.optim, each) for each in _ALGORITHMS):
            raise TypeError(
                f"'{owner}' is a C++ worker, which cannot run {kind.__qualname__}. "
                f"It has torch.optim's {', '.join(_ALGORITHMS)}"
            )
        return "AdamW" if self._sample.defaults.get("decoupled_weight_decay") else kind.__name__

    def defaults(self, owner: str) -> Group:
        self.algorithm(owner)
        return self._sample.defaults

    def options(self, owner: str, options: Group) -> Group:
        """Those that the class knows, as plain numbers."""
        defaults = self._sample.defaults
        decoupled = bool(defaults.get("decoupled_weight_decay"))
        fixed = {"maximize": False, "differentiable": False, "decoupled_weight_decay": decoupled}
        for key, only in fixed.items():
            if bool(options.get(key, only)) != only:
                raise ValueError(
                    f"'{owner}' is a C++ worker, whose {self.algorithm(owner)} cannot run with "
                    f"{key}={options[key]}"
                )
        return {key: _number(value) for key, value in options.items() if key in defaults}

    @functools.cached_property
    def _sample(self) -> torch.optim.Optimizer:
        """Python's class checks the options and has the defaults, which are not all libtorch's."""
        return self.spec.build([{"params": [torch.zeros(1, device="cpu")]}])


def _number(value: Any) -> object:
    if isinstance(value, (tuple, list)):
        return list(map(_number, value))
    return value.item() if hasattr(value, "item") else value
