"""The Python API of the native coordinator, as a `torch.optim.Optimizer`."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from gradwire._extension import native
from gradwire._torch.optimizers import OptimizerBase
from gradwire._torch.trees import on_cpu
from gradwire._worker import worker
from gradwire.optim._groups import Group, checked, complete, listed, select
from gradwire.optim._shard import StateDict, join_state, split_state
from gradwire.optim._spec import LibtorchTranslator, OptimizerSpec
from gradwire.rpc._contexts import checked_id
from gradwire.rpc._rref import RRef


class _StateOnOwners:
    """The value of `DistributedOptimizer.state`. It refuses use: an empty dict would mislead."""

    def _refuse(self, *args: object) -> NoReturn:
        raise RuntimeError(
            "the state of a DistributedOptimizer is on its parameters' owners, not in `state`: "
            "read it with state_dict(), and change it with load_state_dict()"
        )

    __getitem__ = __setitem__ = __delitem__ = __contains__ = __iter__ = __len__ = _refuse
    get = keys = values = items = clear = copy = pop = popitem = setdefault = update = _refuse

    def __repr__(self) -> str:
        return "<on the owners: see state_dict()>"


class DistributedOptimizer(OptimizerBase):
    """Steps each parameter on its owner, with one `optimizer_class(parameters, *args, **kwargs)`
    per owner.

    `params_rref` holds what a plain optimizer takes, parameters or groups of them, and a reference
    may stand for any parameter. `param_groups` is here, and a change to it applies from the next
    step. The state is on the owners, so using `state` raises: see `state_dict`.
    """

    __module__ = "gradwire.optim"

    # Set by gradwire's GradScaler during its `step`.
    _in_own_scaler = False

    def __init__(
        self,
        optimizer_class: Callable[..., torch.optim.Optimizer],
        params_rref: Iterable[Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not callable(optimizer_class):
            raise TypeError(f"expected an optimizer class, not a {type(optimizer_class).__name__}")
        if isinstance(params_rref, (RRef, torch.Tensor)):
            raise TypeError("expected a list of parameters, references or groups, not just one")
        given = listed(params_rref)
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        self._spec = OptimizerSpec(optimizer_class, args, kwargs)
        self._sizes: list[int] = []
        # The base class adds groups one by one, but a user's class must get them all at once.
        self._constructed = False
        super().__init__(groups, {})
        self._constructed = True
        if not any(group["params"] for group in self.param_groups):
            raise ValueError("the optimizer got an empty list of parameters")
        self._coordinator = self._make_coordinator(None)
        groups, self.param_groups = self.param_groups, []
        self._add_groups(groups)

    @property
    def state(self) -> Any:
        return _StateOnOwners()

    @state.setter
    def state(self, value: object) -> None:
        if self._constructed:
            self.state.clear()

    def add_param_group(self, param_group: Group) -> None:
        group = checked(param_group)
        if any(("param_names" in group) != ("param_names" in each) for each in self.param_groups):
            raise ValueError("either all parameter groups have names, or none")
        param_group.update(group)  # as in torch, the user's dict becomes the group
        if self._constructed:
            complete(param_group, self.defaults)
            self._add_groups([param_group])
        else:
            self.param_groups.append(param_group)

    def step(  # type: ignore[override]
        self,
        context_id: int | Callable[[], Any] | None = None,
        closure: Callable[[], Any] | None = None,
    ) -> Any:
        """Applies the context's gradients, or with no context `.grad`, on all owners at once.

        A parameter without one is skipped. Steps from several trainers do not overlap on one owner.
        A closure, which may also come first, runs once before the step, and its result is returned.
        After a step that may have run on only some owners, every step raises until a load.
        """
        if callable(context_id):
            context_id, closure = None, context_id
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._coordinator.step(_checked_context(context_id), self._checked_groups())
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears `.grad` on every owner, and inside a context that context's gradients too."""
        self._coordinator.zero_grad(bool(set_to_none))

    def clip_grad_norm_(
        self,
        max_norm: float,
        context_id: int | None = None,
        *,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
    ) -> torch.Tensor:
        """Scales the context's gradients, or `.grad`, so that their norm over all owners is at most
        `max_norm`. Returns the norm that they had.
        """
        return self._coordinator.clip(
            _checked_context(context_id),
            float(max_norm),
            float(norm_type),
            bool(error_if_nonfinite),
        )

    def state_dict(self) -> StateDict:
        """A copy on the CPU, laid out as by a plain optimizer over the same parameters."""
        self._run_pre_save_hooks()
        # The CPU, whatever a device map says.
        parameters, reported, rest = on_cpu(self._coordinator.state(self._checked_groups()))
        groups = [
            copy.deepcopy(group | {"params": None}) | options
            for group, options in zip(self.param_groups, reported, strict=True)
        ]
        return self._run_post_save_hooks(join_state((parameters, groups, rest), self._sizes))

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes the state of a plain optimizer, or of a distributed one in any placement."""
        whole = self._run_pre_load_hooks(dict(state_dict))
        if missing := [key for key in ("state", "param_groups") if key not in whole]:
            raise ValueError(f"this is not the state dict of an optimizer: it lacks {missing}")
        saved = copy.deepcopy(whole["param_groups"])
        if (sizes := _sizes_of(saved)) != self._sizes:
            raise ValueError(
                f"loaded state dict has parameter groups of the sizes {sizes}, which doesn't match "
                f"the optimizer's {self._sizes}"
            )
        self._checked_groups()
        reported = on_cpu(self._coordinator.load(on_cpu(split_state(whole))))

        for group, old, options in zip(saved, self.param_groups, reported, strict=True):
            group["params"] = old["params"]
            if "param_names" in old:
                group.setdefault("param_names", old["param_names"])
            complete(group, options)
        self.param_groups = saved
        self._coordinator.set_sent_options(0, saved)
        self._run_post_load_hooks()

    def __getstate__(self) -> dict[str, Any]:
        """Sent in a call, it arrives as another handle on the owners' optimizers."""
        own = ("defaults", "param_groups", "_spec", "_sizes", "_constructed")
        return {name: getattr(self, name) for name in own} | {
            "_layout": self._coordinator.layout(),
            "_sent": self._coordinator.sent_options(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        layout, sent = state.pop("_layout"), state.pop("_sent")
        super().__setstate__(state)
        self._coordinator = self._make_coordinator(layout)
        self._coordinator.set_sent_options(0, sent)

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise RuntimeError("cannot copy a DistributedOptimizer: use state_dict()")

    def _before_scaler_step(self) -> None:
        parameters = (each for group in self.param_groups for each in group["params"])
        if not self._in_own_scaler and any(isinstance(each, RRef) for each in parameters):
            raise TypeError(
                "torch.amp.GradScaler cannot reach the gradients behind references: "
                "use gradwire.optim.GradScaler in its place"
            )

    def _unscale(self, context_id: int | None, factor: float) -> bool | None:
        return self._coordinator.unscale(_checked_context(context_id), factor)

    def _make_coordinator(self, layout: object) -> native.OptimizerCoordinator:
        self._translator = LibtorchTranslator(self._spec)  # which the coordinator holds weakly
        return native.OptimizerCoordinator(worker(), self._translator, layout)

    def _checked_groups(self) -> list[Group]:
        if _sizes_of(self.param_groups) != self._sizes:
            raise RuntimeError(
                "the number of param_groups, or of the parameters in one, has changed: use "
                "add_param_group, or make a new optimizer"
            )
        return self.param_groups

    def _add_groups(self, groups: list[Group]) -> None:
        first = len(self._checked_groups())
        kept, defaults, reported = self._coordinator.add_groups(
            [group | {"params": list(map(_reference_to, group["params"]))} for group in groups]
        )
        self.defaults = defaults | self.defaults
        for group, positions, options in zip(groups, kept, reported, strict=True):
            group.update(select(group, positions))
            complete(group, self.defaults | options)
        self.param_groups.extend(groups)
        self._sizes = self._sizes + _sizes_of(groups)
        self._coordinator.set_sent_options(first, groups)


def _checked_context(context_id: int | None) -> int | None:
    return None if context_id is None else checked_id(context_id)


def _reference_to(parameter: torch.Tensor | RRef[Any]) -> RRef[Any]:
    return parameter if isinstance(parameter, RRef) else RRef(parameter)


def _sizes_of(groups: list[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]
