"""Loads a Hugging Face model into an engine without ever holding all of it.

transformers does the reading, renaming and fusing, twice. The first pass keeps the structure and
drops the weights. The second writes each of them into the engine as it arrives.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardline import _native
from shardline._config import ConfigSource, load_config
from shardline._core.engine import Engine
from shardline._core.optimizer import ParamGroups
from shardline._parameters.manager import DeferredWeights, ParameterWriter
from shardline._parameters.meta_init import MetaTensors, is_uninitialized
from shardline._utils.tensors import DTYPES

# Takes the model under construction, a key and its values. Returns whether the model keeps them.
_Receiver = Callable[[Any, str, torch.Tensor], bool]

_PLACEMENT_OPTIONS = (
    *("device_map", "disable_mmap", "distributed_config", "gguf_file"),
    *("quantization_config", "tp_plan"),
)
_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies"),
    *("revision", "subfolder", "token", "trust_remote_code"),
)


def from_pretrained(
    name: str | os.PathLike[str],
    config: ConfigSource,
    *,
    model_class: Any = None,
    prepare: Callable[[Any], nn.Module] | None = None,
    param_groups: Callable[[Any], ParamGroups] | None = None,
    **options: Any,
) -> tuple[Any, Engine]:
    """Loads a model into a new engine, one tensor at a time.

    Args:
        name: A hub name or a directory.
        config: As for Engine.
        model_class: By default, the class that was saved.
        prepare: May freeze parameters or add adapters before sharding, and returns the model. It
            cannot read the weights.
        param_groups: Creates the parameter groups for the prepared model.
        **options: For the class's own from_pretrained.

    Returns:
        The model, in evaluation mode as from transformers, and its engine.

    Raises:
        UsageError: The checkpoint is quantized, or an option would place the weights.
    """
    from shardline.hf.transformers_private import intercept_loading

    config = load_config(config)
    _check_loadable(name, options)
    model_class = model_class or find_saved_class(name, **options)[0]
    meta_tensors = MetaTensors()

    def load_model(receive: _Receiver) -> Any:
        def on_tensor(model: Any, key: str, values: torch.Tensor) -> torch.Tensor:
            _check_unquantized(vars(model.config))  # An adapter's base model is visible only here.
            path, _, attribute = key.rpartition(".")
            target = getattr(model.get_submodule(path), attribute, None)
            is_shardable = isinstance(target, nn.Parameter) and values.dtype in DTYPES
            return values.to("meta") if is_shardable and not receive(model, key, values) else values

        # transformers rejects the meta device when it selects kernels.
        with intercept_loading(on_tensor, meta_tensors.materialize_tensors, _File):
            return model_class.from_pretrained(name, **options)

    # Whether weights are tied depends on their values, if the checkpoint has both.
    model = load_model(lambda built, key, _: _is_tied(built, key))
    meta_tensors.materialize_tensors(model)
    unloaded = {key: p for key, p in model.named_parameters() if p in meta_tensors}
    if prepare:
        model = prepare(model)
        _check_prepared(model, meta_tensors)
    remaining_ids = {id(parameter) for parameter in model.parameters()}
    unloaded = {key: p for key, p in unloaded.items() if id(p) in remaining_ids}

    def load_weights(write_parameter: ParameterWriter) -> None:
        def receive(_model: Any, key: str, values: torch.Tensor) -> bool:
            if key in unloaded:
                write_parameter(unloaded.pop(key), values)
            if not unloaded:
                raise _LoadComplete
            return False

        if not unloaded:
            return
        with contextlib.suppress(_LoadComplete):
            load_model(receive)
            raise _native.UsageError(f"'{next(iter(unloaded))}' is not in the checkpoint {name}.")

    groups = param_groups(model) if param_groups else None
    deferred_weights = DeferredWeights(meta_tensors, load_weights)
    return model, Engine(model, config, param_groups=groups, deferred_weights=deferred_weights)


def find_saved_class(name: str | os.PathLike[str], **options: Any) -> tuple[Any, Any]:
    """The class that a checkpoint was saved from, and its config."""
    import transformers

    saved = transformers.AutoConfig.from_pretrained(name, **_get_hub_options(options))
    known = [cls for cls in saved.architectures or () if hasattr(transformers, cls)]
    return getattr(transformers, known[0] if known else "AutoModelForCausalLM"), saved


def _get_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _HUB_OPTIONS if key in options}


def _check_loadable(name: str | os.PathLike[str], options: dict[str, Any]) -> None:
    import transformers

    for option in _PLACEMENT_OPTIONS:
        if options.get(option) not in (None, False):
            raise _native.UsageError(f"The engine places the weights, so {option} cannot be used.")
    if options.get("output_loading_info"):
        raise _native.UsageError(
            "The result is the model and its engine, so output_loading_info cannot be used."
        )
    # Before transformers asks for the quantizer's libraries, which would not help.
    saved, _ = transformers.PreTrainedConfig.get_config_dict(name, **_get_hub_options(options))
    _check_unquantized(saved)


def _check_unquantized(saved: dict[str, Any]) -> None:
    if saved.get("quantization_config"):
        raise _native.UsageError("A quantized checkpoint cannot be sharded. Use a plain one.")


class _LoadComplete(BaseException):
    """Ends the second pass early, since its model is not used."""


def _is_tied(model: Any, key: str) -> bool:
    return any(key in pair for pair in model.all_tied_weights_keys.items())


def _check_prepared(model: nn.Module, meta_tensors: MetaTensors) -> None:
    if not isinstance(model, nn.Module):
        raise _native.UsageError("prepare must return the model.")
    for name, parameter in model.named_parameters():
        if parameter not in meta_tensors:
            uses_unloaded_values = parameter.is_floating_point() and is_uninitialized(parameter)
        elif parameter.numel() > 1 and any(parameter.stride()):
            uses_unloaded_values = True  # It was replaced.
        else:  # Its one element shows a write in place, which loading would undo.
            uses_unloaded_values = parameter.numel() > 0 and not is_uninitialized(
                parameter.as_strided((), ())
            )
        if uses_unloaded_values:
            raise _native.UsageError(
                f"prepare made '{name}' from weights that are not loaded yet. Change such weights "
                "afterwards, or load the full model and pass it to Engine."
            )


class _File:
    """A safetensors file whose tensors each have a mapping of their own. With one for all, every
    page that was read would count as resident memory until the end.
    """

    def __init__(self, path: str, **_options: Any) -> None:
        self._path = path

    def open(self) -> Any:
        import safetensors

        return safetensors.safe_open(self._path, framework="pt")

    def keys(self) -> list[str]:
        with self.open() as file:
            return list(file.keys())

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self, key)

    def __enter__(self) -> Any:
        return self.open()

    def __exit__(self, *_error: object) -> None:
        return None


class _Slice:
    def __init__(self, file: _File, key: str) -> None:
        self._file = file
        self._key = key

    def __getitem__(self, index: Any) -> Any:
        with self._file.open() as file:
            return file.get_slice(self._key)[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._file.open().get_slice(self._key), name)
