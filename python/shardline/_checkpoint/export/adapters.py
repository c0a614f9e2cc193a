"""Makes the export of a PEFT model reopen as the model that is live."""

import shutil
from pathlib import Path
from typing import Any

from torch import nn

from shardline import _native
from shardline._checkpoint.export.patching import is_instance

ADAPTER_FILE_NAME = "adapter_model.safetensors"
_CONFIG_FILE_NAME = "adapter_config.json"
_DEFAULT_ADAPTER = "default"


def find_adapter_layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")
    }


def unwrap_unloaded_model(model: Any) -> Any:
    """After merge_and_unload() or unload(), returns the base model of a PeftModel."""
    if not is_instance(model, "peft", "PeftModel"):
        return model
    is_tuner = is_instance(model.base_model, "peft.tuners.tuners_utils", "BaseTuner")
    return model.base_model.model if is_tuner and not find_adapter_layers(model) else model


def move_active_adapter_to_root(model: Any, directory: Path) -> None:
    """PEFT writes "default" to `directory` and the others below it, whichever is active."""
    if not is_instance(model, "peft", "PeftModel") or unwrap_unloaded_model(model) is not model:
        return
    active, *other_active = model.active_adapters
    if other_active or active == _DEFAULT_ADAPTER:
        return
    for name in (_CONFIG_FILE_NAME, ADAPTER_FILE_NAME):
        if not (directory / active / name).exists():
            continue
        if (directory / name).exists():
            (directory / _DEFAULT_ADAPTER).mkdir(exist_ok=True)
            (directory / name).rename(directory / _DEFAULT_ADAPTER / name)
        shutil.copyfile(directory / active / name, directory / name)


def validate_merged_adapters(model: nn.Module) -> None:
    """The original base model and the active adapters must compute what the live model does."""
    for name, layer in find_adapter_layers(model).items():
        if inactive := set(layer.merged_adapters) - set(layer.active_adapters):
            raise _native.UsageError(
                f"The adapter {min(inactive)!r} is merged into '{name}' but is not active, so an "
                "export of the adapters would compute other outputs. Call unmerge_adapter() or "
                "merge_and_unload() first."
            )
