"""An optimizer over parameters on many workers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from gradwire._extension import native
from gradwire._future import Future
from gradwire._worker import worker
from gradwire.autograd import attach
from gradwire.rpc import RRef, rpc_async

__all__ = ["DistributedOptimizer"]

_Factory = Callable[..., torch.optim.Optimizer]


class DistributedOptimizer:
    """Steps each parameter on its owner, with one `optimizer_class(parameters, *args, **kwargs)`
    per owner. `params_rref` holds references to the parameters; use `RRef(p)` for local ones.
    """

    def __init__(
        self,
        optimizer_class: _Factory,
        params_rref: Iterable[RRef[Any]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        by_owner: dict[str, list[RRef[Any]]] = {}
        for rref in params_rref:
            if not isinstance(rref, RRef):
                raise TypeError(f"expected an RRef to a parameter, not a {type(rref).__name__}")
            by_owner.setdefault(rref.owner_name(), []).append(rref)
        if not by_owner:
            raise ValueError("the optimizer got an empty list of parameters")
        self._optimizers: list[RRef[torch.optim.Optimizer]] = _wait_for_all(
            [
                rpc_async(owner, _create, (optimizer_class, rrefs, args, kwargs))
                for owner, rrefs in by_owner.items()
            ]
        )

    def step(self, context_id: int) -> None:
        """Applies the context's gradients, on all owners at once.

        A parameter without one is skipped. Steps from several trainers do not overlap on one owner.
        """
        # The calls bring the context to an owner that the forward pass never reached.
        with attach(context_id):
            steps = [
                rpc_async(rref.owner_name(), _step, (rref,))
                for rref in self._optimizers
                if not rref.is_owner()
            ]
            try:
                for rref in self._optimizers:
                    if rref.is_owner():
                        _step(rref)
            finally:
                _wait_for_all(steps)


def _create(
    factory: _Factory, rrefs: list[RRef[Any]], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> RRef[torch.optim.Optimizer]:
    once_each = {id(value): value for value in (rref.local_value() for rref in rrefs)}
    return RRef(factory(list(once_each.values()), *args, **kwargs))


def _step(rref: RRef[torch.optim.Optimizer]) -> None:
    optimizer = rref.local_value()
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    worker().step(native.current_context(), parameters, optimizer.step)


def _wait_for_all(futures: Sequence[Future[Any]]) -> list[Any]:
    """Waits for all before it raises, so that no owner is still at work when the caller goes on."""
    for future in futures:
        future._completion.wait()
    return [future.value() for future in futures]
