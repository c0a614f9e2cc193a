"""Passes configs to the native parser."""

import json
import numbers
import os
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

from shardline import _native

ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | _native.Config


def load_config(
    source: ConfigSource, trainer: _native.TrainerValues | None = None
) -> _native.Config:
    """Reads a native, DeepSpeed or accelerate config. Prints nothing.

    Args:
        source: The path of a YAML or JSON file, a dict, or a loaded config.
        trainer: Supplies the "auto" values of a DeepSpeed config, and must match its literal
            values. It is ignored for a native config and for a loaded one.

    Returns:
        A config that every engine accepts. A loaded config is returned unchanged.

    Raises:
        ConfigError: The config is unreadable or invalid, or conflicts with `trainer`.
    """
    if isinstance(source, _native.Config):
        return source
    if isinstance(source, str | os.PathLike):
        return _native.Config.load(source, trainer)
    if not isinstance(source, Mapping):
        raise _native.ConfigError(
            f"A config is the path of a YAML file or a dict, not {type(source).__name__}."
        )
    return _native.Config.parse(_serialize_config(source), "config dict", trainer)


def apply_overrides(config: _native.Config, overrides: Mapping[str, Any]) -> _native.Config:
    """Merges native keys into a config.

    Args:
        config: It is not modified.
        overrides: Nested native keys. None resets a key or a section to its default.

    Returns:
        The merged config, whose `given` and `given_optimizer_keys` include the overrides.

    Raises:
        ConfigError: The merged config is invalid.
    """
    return config.apply_overrides(_serialize_config(overrides), "config")


def print_notes(config: _native.Config) -> None:
    """Prints to stderr what importing a DeepSpeed config superseded, ignored or assumed."""
    if (settings := config.deepspeed) and settings.notes:
        print(f"shardline: {settings.origin}", *settings.notes, sep="\n  ", file=sys.stderr)


def _serialize_config(source: Mapping[str, Any]) -> str:
    try:
        return json.dumps(source, ensure_ascii=False, default=_to_json_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise _native.ConfigError(f"config dict: {error}") from error


def _to_json_value(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):  # A module class in zero.units.
        return value.__name__
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"{value!r} is not a number, a string, a path, a class, a list or a dict.")
