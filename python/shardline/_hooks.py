"""Hooks that neither leak nor transfer to a copy of the model."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

_GRAPH_BREAK_REASON = (
    "Shardline's hooks cannot be part of a graph. Leave out fullgraph=True, or replace each block "
    "with torch.compile(block, fullgraph=True) before creating the engine."
)


class ModuleHook:
    """Calls `callback()` as a forward pre-hook, and `callback(output)` as a forward hook.

    A pickled or deep-copied model gets an InertHook instead, so the copy is a plain model.
    """

    def __init__(self, callback: Callable[..., Any]) -> None:
        self._callback = disable_compilation(callback)

    def __call__(self, _module: object, _args: object, *output: object) -> None:
        self._callback(*output)

    def __reduce__(self) -> tuple[Any, ...]:
        return InertHook, ()


class ReplacingHook(ModuleHook):
    """Passes all arguments but the module to `callback`, and returns its result."""

    def __call__(self, _module: object, *values: object) -> Any:
        return self._callback(*values)


class InertHook:
    """Pickled models refer to this class by its module and name, so neither may change."""

    def __call__(self, *_args: object) -> None:
        return None


def disable_compilation(callback: Callable[..., Any]) -> Any:
    """torch.compile would otherwise trace the engine's bookkeeping again for each of its states."""
    accepts_reason = "reason" in inspect.signature(torch.compiler.disable).parameters
    options: dict[str, Any] = {"reason": _GRAPH_BREAK_REASON} if accepts_reason else {}
    return torch.compiler.disable(callback, **options)


def create_weak_hook(method: Callable[..., None], *args: object) -> Callable[..., None]:
    """A hook that ignores its arguments and calls `method(*args)` while the method's object lives.

    The garbage collector cannot see a reference cycle through a hook that autograd owns.
    """
    owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

    def hook(*_ignored: object) -> None:
        if (target := owner()) is not None:
            function(target, *args)

    return hook
