"""Prevents a rank's part of the experts from being saved or copied as if it were all of them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from shardline import _native
from shardline._hooks import ReplacingHook
from shardline._parameters.weight import Weight
from shardline._utils.placeholder import PlaceholderTensor
from shardline._utils.torch_private import register_load_pre_hook, register_state_dict_hook


class _StateDictHook(ReplacingHook):
    """Makes pickling or deep-copying the module raise, unless the experts are joined."""

    def __init__(self, callback: Callable[..., None], weight: Weight) -> None:
        super().__init__(callback)
        self._weight = weight

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._weight.has_all_experts:
            raise _native.UsageError(_format_error(self._weight))
        return super().__reduce__()


def register_state_dict_hooks(
    module: nn.Module, weights: Mapping[str, Weight]
) -> Iterator[RemovableHandle]:
    """`weights` maps the names of the split parameters in `module` to their weights.

    A state dict has placeholders for them, so its other entries, such as adapters, can be saved.
    """

    def iter_split(state: dict[str, Any], prefix: str) -> Iterator[tuple[str, Weight]]:
        for name, weight in weights.items():
            if prefix + name in state and not weight.has_all_experts:
                yield prefix + name, weight

    def insert_placeholders(state: dict[str, Any], prefix: str, *_rest: object) -> None:
        for key, weight in iter_split(state, prefix):
            like = state[key].new_empty(()).expand(weight.shape)
            state[key] = PlaceholderTensor.create(like, weight.name, _format_error(weight))

    def select_local_experts(state: dict[str, Any], prefix: str, *_rest: object) -> None:
        for key, weight in iter_split(state, prefix):
            if getattr(state[key], "shape", None) == weight.shape:
                state[key] = state[key][weight.expert_slice]

    first = next(iter(weights.values()))
    yield register_state_dict_hook(module, _StateDictHook(insert_placeholders, first))
    yield register_load_pre_hook(module, _StateDictHook(select_local_experts, first))


def _format_error(weight: Weight) -> str:
    return (
        f"This rank holds only its share of the experts in '{weight.name}'. Take a state_dict(), "
        "save or copy the model while all ranks are in engine.gathered(), or after "
        "close(gather=True)."
    )
