"""Finds the parameter behind each position in another trainer's optimizer state.

torch's state dict lists each group's parameters by position alone, and state that lands on another parameter of the
same shape spoils the run in silence. So a match needs evidence, and the first of these that holds is taken:

1. The file has `param_names`.
2. The optimizer has the file's groups, in any order: each has one counterpart with the same shapes, whose settings
   stand in the same proportion to the other groups'.
3. The user has built the optimizer, and its groups have the file's shapes in their order.
4. There is one way alone to deal out the parameters, in the model's order, so that the shapes fit the file's groups.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ...errors import CheckpointError
from ...optim import kinds
from ..format.encoding import decode
from .optimizer_record import Member, Parameters, members_of

WEIGHTS_ALONE = "pass load_all_state=False to take the weights alone."
_MOST_DEALS = 1000  # With more partial deals open at once, the shapes are taken not to tell.

Slot = Collection[torch.Size]  # The shapes that the parameter at one position may have.
Groups = list[list[Member]]


def name_positions(
    optimizer: Optimizer, record: Mapping[str, Any], parameters: Parameters, order: Sequence[str], *, by_rules: bool
) -> None:
    """Set `param_names` in each group of another trainer's `record`.

    Args:
        optimizer: The one that will get the state.
        record: torch's state dict.
        parameters: The model's, by name.
        order: The keys of the file's weights, which have the order of the saved model. It may be empty.
        by_rules: Whether rules of the config have made the optimizer's groups, so that their order says nothing.

    Raises:
        CheckpointError: If the parameters can't be known.
    """
    members = members_of(optimizer, parameters)
    theirs = [group for group in record["param_groups"] if group["params"]]
    count = sum(len(group["params"]) for group in theirs)
    named = {name for group in theirs for name in group.get("param_names") or ()}
    if len(named) == count and named <= {member.name for member in members}:
        return
    shapes = {member.parameter.shape for member in members}
    slots = [[_shapes_for(record["state"].get(key), shapes, optimizer) for key in each["params"]] for each in theirs]
    # Many trainers leave the frozen parameters out.
    listed = members if len(members) == count else [member for member in members if member.parameter.requires_grad]
    if len(listed) != count:
        raise CheckpointError(
            f"The checkpoint's optimizer has {count} parameters and this one has {len(members)}. "
            f"Train the same ones, or {WEIGHTS_ALONE}"
        )
    places = sorted({member.group for member in listed})
    ours = [_as_saved([member for member in listed if member.group == at], parameters, order) for at in places]
    found = _same_groups(ours, [optimizer.param_groups[at] for at in places], slots, decode(theirs))
    if found is None and not by_rules and len(ours) == len(slots) and all(map(_fits, ours, slots)):
        found = ours
    if found is None:
        found = _only_deal(_as_saved(_sorted_as(listed, list(parameters)), parameters, order), slots)
    for group, its_members in zip(theirs, found, strict=True):
        group["param_names"] = [member.name for member in its_members]


def _shapes_for(state: Any, shapes: set[torch.Size], optimizer: Optimizer) -> Slot:
    """Those of the parameters' `shapes` that one position's `state` may be for."""
    values = state.values() if isinstance(state, Mapping) else ()
    found = {value.shape for value in values if getattr(value, "shape", ())}
    if not found or not kinds.is_torchs(kinds.own_share(optimizer) or optimizer):
        return found & shapes or shapes
    # In torch's optimizers a state has its parameter's shape, or 1 along a factored axis.
    return {torch.Size(map(max, zip(*found, strict=False)))}


def _sorted_as(members: list[Member], names: Sequence[str]) -> list[Member]:
    """`members` in the order of `names`. Those that it lacks come last."""
    place = {name: at for at, name in enumerate(names)}
    return sorted(members, key=lambda member: place.get(member.name, len(place)))


def _as_saved(members: list[Member], parameters: Parameters, order: Sequence[str]) -> list[Member]:
    """If `members` have the model's order, they get that of the saved model, which may declare its layers otherwise."""
    names = [member.name for member in members]
    in_model_order = names == [member.name for member in _sorted_as(members, list(parameters))]
    return _sorted_as(members, order) if in_model_order and set(order).issuperset(names) else members


def _fits(members: list[Member], slots: list[Slot]) -> bool:
    pairs = zip(members, slots, strict=False)
    return len(members) == len(slots) and all(member.parameter.shape in slot for member, slot in pairs)


def _same_groups(
    ours: Groups, our_settings: list[dict[str, Any]], slots: list[list[Slot]], their_settings: list[dict[str, Any]]
) -> Groups | None:
    """`ours` in the order of the file's groups, if shapes and settings give each of those one counterpart."""
    if len(ours) != len(slots):
        return None
    shared = set.intersection(*map(set, our_settings + their_settings))
    # A schedule may have made the rates alike, or a warm-up may have made them 0. Then the first ones still differ.
    for rate in ("lr", "initial_lr"):
        keys = sorted(shared - {"lr", "initial_lr"})
        mine, saved = (_proportions(groups, keys, rate) for groups in (our_settings, their_settings))
        matches = [
            [at for at, members in enumerate(ours) if _fits(members, its_slots) and _are_close(mine[at], its_values)]
            for its_slots, its_values in zip(slots, saved, strict=True)
        ]
        if all(len(each) == 1 for each in matches) and len({each[0] for each in matches}) == len(ours):
            return [ours[each[0]] for each in matches]
    return None


def _proportions(groups: list[dict[str, Any]], keys: list[str], rate: str) -> list[list[float]]:
    """For each group, its numeric settings as shares of the largest. So a change of all alike does not show."""
    columns = [[group.get(rate, group.get("lr")) for group in groups]]
    columns += [[group[key] for group in groups] for key in keys]
    shares = []
    for column in columns:
        numbers = [float(value) if isinstance(value, (int, float, torch.Tensor)) else 0.0 for value in column]
        largest = max(map(abs, numbers))
        shares.append([number / largest if largest else 1.0 for number in numbers])
    return [list(row) for row in zip(*shares, strict=True)]


def _are_close(ours: list[float], theirs: list[float]) -> bool:
    return all(math.isclose(one, other, rel_tol=1e-4) for one, other in zip(ours, theirs, strict=True))


def _only_deal(members: list[Member], slots: list[list[Slot]]) -> Groups:
    """Deal `members`, in their order, to the file's groups. Raises CheckpointError unless just one deal fits."""
    # By how far each group is filled: the group of each member so far, or None if several deals lead there.
    deals: dict[tuple[int, ...], tuple[int, ...] | None] = {(0,) * len(slots): ()}
    for member in members:
        longer: dict[tuple[int, ...], tuple[int, ...] | None] = {}
        for filled, deal in deals.items():
            for at, count in enumerate(filled):
                if count < len(slots[at]) and member.parameter.shape in slots[at][count]:
                    after = (*filled[:at], count + 1, *filled[at + 1 :])
                    longer[after] = None if deal is None or after in longer else (*deal, at)
        if not longer:
            raise CheckpointError(
                f"The checkpoint's optimizer has its parameters in another order: the state in the place of "
                f"{member.name} has another shape. Pass an optimizer that is built as it was, or {WEIGHTS_ALONE}"
            )
        deals = longer
        if len(deals) > _MOST_DEALS:
            break
    deal = next(iter(deals.values())) if len(deals) == 1 else None
    if deal is None:
        raise CheckpointError(
            f"The checkpoint's optimizer has groups of {list(map(len, slots))} parameters and does not name them. "
            "Their shapes fit this model in several ways, so the state could land on the wrong ones. Give "
            "train.param_groups the same groups with the same settings, or pass an optimizer that is built as it was "
            f"(optimizers=), or {WEIGHTS_ALONE}"
        )
    return [[member for member, at in zip(members, deal, strict=True) if at == group] for group in range(len(slots))]
