"""Finds the open engine that manages a parameter."""

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from shardline._core.engine import Engine

_engines_by_parameter_id: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()


def get_engine(parameter: torch.Tensor) -> "Engine | None":
    return _engines_by_parameter_id.get(id(parameter))


def is_managed(tensor: torch.Tensor) -> bool:
    return id(tensor) in _engines_by_parameter_id


def register_engine(engine: "Engine", parameter_ids: Iterable[int]) -> None:
    _engines_by_parameter_id.update(dict.fromkeys(parameter_ids, engine))


def unregister_engine(parameter_ids: Iterable[int]) -> None:
    for parameter_id in parameter_ids:
        del _engines_by_parameter_id[parameter_id]
