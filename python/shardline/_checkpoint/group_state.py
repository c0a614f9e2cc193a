"""Saves and restores the hyperparameters of an optimizer's parameter groups."""

import copy
from typing import Any

import torch

from shardline._parameters.layout import Layout

_HYPERPARAMETER_KEYS = ("lr", "betas", "eps", "weight_decay")
_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")


class GroupState:
    """Records the groups' initial values, to distinguish new settings from scheduler updates."""

    def __init__(self, optimizer: torch.optim.Optimizer, layout: Layout) -> None:
        self._optimizer = optimizer
        self._layout = layout
        self._initial_values = copy.deepcopy(self._get_values())  # Schedulers write into tensors.

    def state_dict(self) -> dict[str, Any]:
        """Returns each group's current values, initial values and parameter names."""
        return {
            "groups": self._get_values(),
            "configured": self._initial_values,
            "members": self._get_parameter_names(),
        }

    def load_state_dict(self, state: dict[str, Any], *, uses_base_lr: bool) -> None:
        """Restores each group that has the same parameters as a saved one.

        A scheduler continues from the saved values. A hyperparameter keeps this run's value if the
        saved run never changed it and this run configures another one.

        Args:
            state: A result of state_dict().
            uses_base_lr: Whether to restore the rates from before the saved run's scheduler,
                because this engine applies that schedule itself.
        """
        groups = self._optimizer.param_groups
        rows = zip(groups, self._initial_values, self._get_parameter_names(), strict=True)
        for group, initial, names in rows:
            if names not in state["members"]:
                continue
            index = state["members"].index(names)
            saved_initial = state["configured"][index]
            saved_values = dict(state["groups"][index])
            base_lr = saved_values.get("initial_lr", saved_initial["lr"])
            if uses_base_lr:
                saved_values["lr"] = base_lr
            if isinstance(
                base_lr, torch.Tensor
            ):  # Format 1 has the scheduled rate as "configured".
                saved_initial = {**saved_initial, "lr": base_lr}
            for key, value in saved_values.items():
                was_constant = key in _HYPERPARAMETER_KEYS and _are_equal(value, saved_initial[key])
                if not was_constant or _are_equal(initial[key], saved_initial[key]):
                    set_group_value(group, key, value)

    def _get_values(self) -> list[dict[str, Any]]:
        keys = _HYPERPARAMETER_KEYS + _SCHEDULER_KEYS
        return [{k: group[k] for k in keys if k in group} for group in self._optimizer.param_groups]

    def _get_parameter_names(self) -> list[tuple[str, ...]]:
        weights = self._layout.by_id
        return [
            tuple(sorted(weights[id(p)].name for p in group["params"] if id(p) in weights))
            for group in self._optimizer.param_groups
        ]


def set_group_value(group: dict[str, Any], key: str, value: Any) -> None:
    """A tensor rate is written in place, since the program may hold it."""
    if key == "lr" and isinstance(group[key], torch.Tensor):
        group[key].fill_(float(value))
    else:
        group[key] = value


def _are_equal(first: Any, second: Any) -> bool:
    """Compares numbers, sequences of numbers and tensors by value."""
    tensors = [torch.as_tensor(v, dtype=torch.float64, device="cpu") for v in (first, second)]
    return torch.equal(*tensors)
