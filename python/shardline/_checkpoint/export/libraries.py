"""Selects a model's save function, and configures its library for a trace. Imports no library."""

import copy
import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from shardline._checkpoint.export.adapters import unwrap_unloaded_model
from shardline._checkpoint.export.lazy_tensor import LazyTensor
from shardline._checkpoint.export.patching import Patches, is_instance
from shardline._checkpoint.export.recorder import SafetensorsRecorder, StateDict
from shardline._checkpoint.export.value_loader import ValueLoader, ValuesRequired
from shardline._utils.torch_private import get_parameter_table

MODEL_FILE_NAME = "model.safetensors"


def save_with_library(model: Any, recorder: SafetensorsRecorder) -> None:
    """Calls save_pretrained(), without a model card. Without that method, saves the state dict."""
    model = unwrap_unloaded_model(model)
    save = getattr(model, "save_pretrained", None)
    if not callable(save):
        recorder.record_file(model.state_dict(), recorder.directory / MODEL_FILE_NAME)
        return
    # The card of sentence-transformers runs the model, and sends requests to the hub.
    has_option = "create_model_card" in inspect.signature(save).parameters
    with Patches() as patches:
        if is_instance(model, "peft", "PeftModel"):
            patches.set_item(vars(model), "create_or_update_model_card", lambda _directory: None)
        save(str(recorder.directory), **({"create_model_card": False} if has_option else {}))


def configure_libraries(model: nn.Module, loader: ValueLoader, patches: Patches) -> None:
    modeling_utils = sys.modules.get("transformers.modeling_utils")
    if modeling_utils is None:
        return
    convert = functools.partial(_convert_keys, modeling_utils.revert_weight_conversion, loader)
    patches.set_attribute(modeling_utils, "revert_weight_conversion", convert)
    logging = modeling_utils.logging
    patches.set_attribute(logging, "tqdm", logging.EmptyTqdm)

    models = [each for each in model.modules() if isinstance(each, modeling_utils.PreTrainedModel)]
    for config in (each.config for each in models):
        for name in ("dtype", "architectures"):  # save_pretrained() sets them on this rank only.
            patches.callback(setattr, config, name, copy.copy(getattr(config, name, None)))

    for module in model.modules():
        # Each forward pass of CPT begins by overwriting this parameter with its projection.
        if is_instance(module, "peft.tuners.cpt.model", "CPTEmbedding"):
            table = get_parameter_table(module.get_submodule("delta_embedding"))
            patches.set_item(table, "weight", copy.deepcopy(table["weight"]))

    # PEFT reads the base model's original config to detect a resized vocabulary.
    if peft_utils := sys.modules.get("peft.utils.save_and_load"):
        patches.set_attribute(peft_utils, "check_file_exists_on_hf_hub", _is_in_hub_cache)
        for cls in {type(each.config) for each in models}:
            load = functools.partial(_load_cached_config, cls.from_pretrained)
            patches.set_attribute(cls, "from_pretrained", staticmethod(load))


def _convert_keys(
    convert: Callable[..., StateDict], loader: ValueLoader, model: nn.Module, state_dict: StateDict
) -> StateDict:
    """Converts to the published format of transformers, if that only renames and splits tensors.

    A format that reorders elements cannot be streamed. The result is then the in-memory format,
    which transformers loads too.
    """
    try:
        with loader.forbid_loading():
            converted = convert(model, dict(state_dict))
    except ValuesRequired:
        return state_dict
    lazy_tensors = (tensor for tensor in converted.values() if isinstance(tensor, LazyTensor))
    return converted if all(tensor.find_slice() for tensor in lazy_tensors) else state_dict


def _find_in_hub_cache(repository: str, file_name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(repository, file_name)
    except ValueError:  # `repository` is not a valid name.
        return None
    return Path(path) if isinstance(path, str) else None


def _is_in_hub_cache(repository: str, file_name: str, **_options: object) -> bool:
    return _find_in_hub_cache(repository, file_name) is not None


def _load_cached_config(load: Callable[..., Any], name: Any, *args: Any, **kwargs: Any) -> Any:
    """With local_files_only alone, some versions of huggingface_hub still send a request."""
    path = None if os.path.exists(name) else _find_in_hub_cache(str(name), "config.json")
    return load(str(path.parent) if path else name, *args, **kwargs)
