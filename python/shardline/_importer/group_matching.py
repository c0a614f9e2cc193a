"""Derives the parameter names of an optimizer's state dict, which has only indices."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from shardline import _native

Shape = tuple[int, ...]


def match_groups(
    optimizer: Mapping[str, Any],
    shapes: Mapping[str, Shape],
    decay_names: Collection[str],
    path: Path,
) -> list[list[str]]:
    """Returns the parameter names of each group, if exactly one assignment fits.

    A group must list its parameters in the order of the model. The Trainer's own optimizer has two
    groups: the parameters with weight decay, and the others.

    Args:
        optimizer: The optimizer's state dict.
        shapes: The parameters that may be trainable, in the order of the model.
        decay_names: The parameters to which the Trainer applies weight decay.
        path: The optimizer's file, for error messages.

    Raises:
        CheckpointError: No assignment fits the shapes of the moments, or several do.
    """
    groups, states = optimizer["param_groups"], optimizer["state"]
    # A parameter that never had a gradient has no state, and matches any shape.
    saved_shapes = [
        [states[i]["exp_avg"].shape if states.get(i) else None for i in group["params"]]
        for group in groups
    ]
    candidate_lists = [[list(shapes)] * len(groups)]
    if all("param_names" in group for group in groups):
        candidate_lists = [[[n for n in group["param_names"] if n in shapes] for group in groups]]
    elif len(groups) == 2:
        decay_split = [[n for n in shapes if (n in decay_names) == has] for has in (True, False)]
        candidate_lists.insert(0, decay_split)

    for candidates in candidate_lists:
        pairs = list(zip(saved_shapes, candidates, strict=True))
        earliest = [_match_greedily(saved, names, shapes) for saved, names in pairs]
        if list(map(len, earliest)) != list(map(len, saved_shapes)):
            continue
        # Every other match lies between the earliest and the latest one.
        for names, (saved, group_candidates) in zip(earliest, pairs, strict=True):
            latest = _match_greedily(saved[::-1], group_candidates[::-1], shapes)[::-1]
            for first, last in zip(names, latest, strict=True):
                if first != last:
                    raise _create_ambiguity_error(path, first, last)
        all_names = [name for names in earliest for name in names]
        if len(set(all_names)) == len(all_names):
            return earliest
    raise _native.CheckpointError(
        f"The groups in '{path}', of {list(map(len, saved_shapes))} parameters, do not match the "
        f"shapes and the order of the model's {len(shapes)} trainable parameters. Check --model "
        "and --frozen. An optimizer with another order must be created from named_parameters(), "
        "so that it saves the names."
    )


def _match_greedily(
    saved_shapes: Sequence[Shape | None], names: Sequence[str], shapes: Mapping[str, Shape]
) -> list[str]:
    """Returns the earliest subsequence of `names` for the longest prefix of `saved_shapes`."""
    matched: list[str] = []
    for name in names:
        if len(matched) < len(saved_shapes) and saved_shapes[len(matched)] in (None, shapes[name]):
            matched.append(name)
    return matched


def _create_ambiguity_error(path: Path, first: str, second: str) -> Exception:
    return _native.CheckpointError(
        f"'{path}' has no parameter names, and its assignment is ambiguous: one state fits both "
        f"{first!r} and {second!r}. If parameters were frozen, name them with --frozen PATTERN. An "
        "optimizer with custom groups must be created from named_parameters(), so that it saves "
        "the names."
    )
