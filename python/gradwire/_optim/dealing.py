"""Deals the parameters of new groups out to their owners."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from gradwire._errands import run_errands
from gradwire._optim.groups import Group, select
from gradwire._optim.owners import Owner
from gradwire._rref import RRef


@dataclasses.dataclass
class Hand:
    """What one owner gets."""

    owner: Owner
    # By their index in the whole optimizer.
    groups: dict[int, Group] = dataclasses.field(default_factory=dict)
    parameters: list[int] = dataclasses.field(default_factory=list)
    identities: set[int] = dataclasses.field(default_factory=set)

    def note_taken(self) -> None:
        self.owner.groups += self.groups
        self.owner.parameters += self.parameters
        self.owner.identities |= self.identities


def deal(
    groups: list[Group],
    before: list[Group],
    owners_of: Callable[[list[RRef[Any]]], dict[str, Owner]],
) -> tuple[list[Group], dict[str, Hand]]:
    """The groups with each tied weight listed once, and the hands by the names of their owners.

    `before` holds the groups that the optimizer has already. This changes nothing anywhere.
    """
    rrefs = [[_reference_to(each) for each in group["params"]] for group in groups]
    owned: dict[str, list[RRef[Any]]] = {}
    for rref in (each for row in rrefs for each in row):
        owned.setdefault(rref.owner_name(), []).append(rref)
    owners = owners_of([own[0] for own in owned.values()])
    hands = {name: Hand(owners[name]) for name in owned}
    answers = run_errands([hands[name].owner.identify(own) for name, own in owned.items()])
    identities = dict(zip(owned, map(iter, answers), strict=True))

    count = sum(len(group["params"]) for group in before)
    untied = []
    for index, (group, row) in enumerate(zip(groups, rrefs, strict=True), len(before)):
        firsts: dict[tuple[str, int], int] = {}
        for place, rref in enumerate(row):
            firsts.setdefault((rref.owner_name(), next(identities[rref.owner_name()])), place)
        untied.append(select(group, list(firsts.values())))

        places: dict[str, list[int]] = {}
        for (name, identity), place in firsts.items():
            hand = hands[name]
            if identity in hand.identities or identity in hand.owner.identities:
                raise ValueError(
                    "some parameters appear in more than one parameter group: parameter "
                    f"{place} of group {index}, on '{name}', is in an earlier group too"
                )
            hand.identities.add(identity)
            hand.parameters.append(count)
            count += 1
            places.setdefault(name, []).append(place)
        for name, own_places in places.items():
            hands[name].groups[index] = select(group | {"params": row}, own_places)
    return untied, hands


def _reference_to(parameter: torch.Tensor | RRef[Any]) -> RRef[Any]:
    return parameter if isinstance(parameter, RRef) else RRef(parameter)
