"""An optimizer over parameters on many workers."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from gradwire._contexts import checked_id, outside_context
from gradwire._errands import on_cpu, run_errands
from gradwire._extension import native
from gradwire._optim.cpp_owner import CppOwner
from gradwire._optim.dealing import deal
from gradwire._optim.groups import Group, SentOptions, checked, listed, options_of
from gradwire._optim.owners import Owner
from gradwire._optim.share import Recipe, StateDict
from gradwire._rref import RRef
from gradwire._worker import worker

__all__ = ["DistributedOptimizer"]


class DistributedOptimizer(torch.optim.Optimizer):
    """Steps each parameter on its owner, with one `optimizer_class(parameters, *args, **kwargs)`
    per owner.

    `params_rref` holds what a plain optimizer takes, parameters or groups of them, and a reference
    may stand for any parameter. `param_groups` is here, and a change to it applies from the next
    step. The state is on the owners, so `state` is empty: see `state_dict`.
    """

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
        self._recipe = Recipe(optimizer_class, args, kwargs)
        self._owners: dict[str, Owner] = {}
        self._sent = SentOptions([])
        # The base class adds groups one by one, but a user's class must get them all at once.
        self._constructed = False
        super().__init__(groups, {})
        self._constructed = True
        if not any(group["params"] for group in self.param_groups):
            raise ValueError("the optimizer got an empty list of parameters")
        groups, self.param_groups = self.param_groups, []
        self._add_groups(groups)

    def add_param_group(self, param_group: Group) -> None:
        group = checked(param_group)
        if any(("param_names" in group) != ("param_names" in each) for each in self.param_groups):
            raise ValueError("either all parameter groups have names, or none")
        param_group.update(group)  # as in torch, the user's dict becomes the group
        if self._constructed:
            _complete(param_group, self.defaults)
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
        """
        if callable(context_id):
            context_id, closure = None, context_id
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        changes = self._sent.changes(self.param_groups)
        before = _enter(context_id)
        try:
            errands = [owner.step(changes) for owner in self._owners.values()]
            if changes:
                self._sent.doubt(changes)
            run_errands(errands)
        finally:
            native.exchange_context(before)
        if changes:
            self._sent.confirm(changes)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears `.grad` on every owner, and inside a context that context's gradients too."""
        self._tell_all("zero_grad", bool(set_to_none))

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
        max_norm, norm_type = float(max_norm), float(norm_type)
        if not max_norm >= 0:
            raise ValueError(f"max_norm must not be negative, but is {max_norm}")
        indices = [index for owner in self._owners.values() for index in owner.parameters]
        before = _enter(context_id)
        try:
            norms = torch.cat(on_cpu(self._tell_all("norms", norm_type)))  # whatever a map says
            total = native.total_norm(
                norms[torch.tensor(indices, device="cpu").argsort()], norm_type
            )
            if error_if_nonfinite and not total.isfinite():
                raise RuntimeError(f"the gradients' norm is non-finite ({total.item()})")
            if (factor := native.clipping_factor(total, max_norm)) != 1:
                self._tell_all("scale", factor)
        finally:
            native.exchange_context(before)
        return total

    def state_dict(self) -> StateDict:
        """A copy on the CPU, laid out as by a plain optimizer over the same parameters."""
        for pre_hook in self._optimizer_state_dict_pre_hooks.values():
            pre_hook(self)
        changes = self._sent.changes(self.param_groups)
        with outside_context():
            parts = on_cpu(self._tell_all("state"))

        whole: StateDict = {"state": {}, "param_groups": []}
        count = 0
        for group in self.param_groups:
            indices = list(range(count, count := count + len(group["params"])))
            whole["param_groups"].append(copy.deepcopy(group | {"params": indices}))
        for owner, part in zip(self._owners.values(), parts, strict=True):
            owner.add_state(whole, part)
        for index, key, value in changes:  # the owners hear of these with the next step
            whole["param_groups"][index][key] = value
        state = whole["state"]
        whole["state"] = {index: state[index] for index in range(count) if index in state} | state
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            whole = _or_else(post_hook(self, whole), whole)
        return whole

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes the state of a plain optimizer, or of a distributed one in any placement."""
        whole = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            whole = _or_else(pre_hook(self, whole), whole)
        if missing := [key for key in ("state", "param_groups") if key not in whole]:
            raise ValueError(f"this is not the state dict of an optimizer: it lacks {missing}")
        saved = copy.deepcopy(whole["param_groups"])
        sizes, own_sizes = ([len(g["params"]) for g in each] for each in (saved, self.param_groups))
        if sizes != own_sizes:
            raise ValueError(
                f"loaded state dict has parameter groups of the sizes {sizes}, which doesn't match "
                f"the optimizer's {own_sizes}"
            )
        with outside_context():
            results = run_errands([owner.load(whole) for owner in self._owners.values()])

        for group, old in zip(saved, self.param_groups, strict=True):
            group["params"] = old["params"]
            if "param_names" in old:
                group.setdefault("param_names", old["param_names"])
        for owner, result in zip(self._owners.values(), results, strict=True):
            for index, options in zip(owner.groups, owner.loaded(result), strict=True):
                saved[index] = options | saved[index]
        self.param_groups = saved
        self._sent = SentOptions(saved)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        """Sent in a call, it arrives as another handle on the owners' optimizers."""
        own = ("_recipe", "_owners", "_sent", "_constructed")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise RuntimeError("cannot copy a DistributedOptimizer: use state_dict()")

    def _tell_all(self, operation: str, *args: object) -> list[Any]:
        return run_errands([owner.errand(operation, *args) for owner in self._owners.values()])

    def _add_groups(self, groups: list[Group]) -> None:
        with outside_context():
            untied, hands = deal(groups, self.param_groups, self._owners_of)
            # New owners go first, since nothing is left behind if one of them refuses.
            new = [hand for name, hand in hands.items() if name not in self._owners]
            results = run_errands(
                [hand.owner.create(self._recipe, list(hand.groups.values())) for hand in new]
            )
            run_errands(
                [
                    hand.owner.add_group(group)
                    for name, hand in hands.items()
                    if name in self._owners
                    for group in hand.groups.values()
                ]
            )
        whole = self.param_groups + groups
        for hand, result in zip(new, results, strict=True):
            defaults, options = hand.owner.created(result)
            self.defaults = defaults | self.defaults
            for index, completed in zip(hand.groups, options, strict=False):
                _complete(whole[index], completed)
        for name, hand in hands.items():
            hand.note_taken()
            self._owners[name] = hand.owner
        for group, members in zip(groups, untied, strict=True):
            group.update(members)
            _complete(group, self.defaults)
            self.param_groups.append(group)
            self._sent.add(group)

    def _owners_of(self, rrefs: list[RRef[Any]]) -> dict[str, Owner]:
        """By name. Those that are new are asked for their language."""
        new = [rref for rref in rrefs if rref.owner_name() not in self._owners]
        far = [rref for rref in new if not rref.is_owner()]
        languages = run_errands([(rref, "gradwire.language", ()) for rref in far])
        owners = self._owners | {rref.owner_name(): Owner() for rref in new}
        for name, language in zip(map(RRef.owner_name, far), languages, strict=True):
            if language != "python":
                owners[name] = CppOwner(name, self._recipe)
        return owners


def _enter(context_id: int | None) -> int:
    """Calls then bring the context along, also to an owner that the forward pass never reached."""
    if context_id is None:
        return native.exchange_context(0)
    return worker().attach_context(checked_id(context_id))


def _complete(group: Group, options: Group) -> None:
    for key, value in options_of(options).items():
        group.setdefault(key, value)


def _or_else(result: StateDict | None, given: StateDict) -> StateDict:
    return given if result is None else result
