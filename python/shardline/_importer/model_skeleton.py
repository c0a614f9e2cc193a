"""Builds the model of a Trainer's checkpoint on the meta device, for its names and their order."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardline import _native
from shardline._importer.stored_tensor import StoredTensor, read_json

ADAPTER_CONFIG = "adapter_config.json"

_TASK_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


def build_skeleton(
    directory: Path, model_name: str | None, tensors: Mapping[str, StoredTensor]
) -> Any:
    """Returns the transformers or PEFT model, without values. Runs no code from the checkpoint.

    Args:
        directory: The Trainer's checkpoint.
        model_name: Replaces the checkpoint's config.json, or the base model of its adapter.
        tensors: The contents of its weight files.

    Raises:
        CheckpointError: The config is missing, or the installed libraries cannot build it.
    """
    is_adapter = (directory / ADAPTER_CONFIG).is_file()
    adapter = read_json(directory / ADAPTER_CONFIG) if is_adapter else {}
    name = model_name or adapter.get("base_model_name_or_path") or str(directory)
    class_name = _TASK_CLASSES.get(adapter.get("task_type") or "")
    class_name = class_name or (adapter.get("auto_mapping") or {}).get("base_model_class")
    try:
        model = _build_base_model(name, class_name)
        if is_adapter:
            _resize_vocabulary(model, tensors)
        return _add_adapter(model, directory) if is_adapter else model
    except Exception as error:  # A model's code may raise any type for an invalid config.json.
        raise _native.CheckpointError(
            f"optimizer.pt has no parameter names, so the import needs the model's structure, but "
            f"cannot build it from {name!r}: {error}\nPass a directory with the config.json of a "
            "model class of transformers as --model."
        ) from error


def list_decay_names(model: Any) -> set[str]:
    """Returns the names of the parameters to which the stock Trainer applies weight decay."""
    import transformers

    trainer_class: Any = transformers.Trainer
    return set(trainer_class.get_decay_parameter_names(None, model))


def _build_base_model(name: str, class_name: str | None) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    model_class = getattr(transformers, class_name or (config.architectures or ["AutoModel"])[0])
    with torch.device("meta"):
        if issubclass(model_class, transformers.PreTrainedModel):
            return model_class(config)
        return model_class.from_config(config, trust_remote_code=False)


def _resize_vocabulary(model: Any, tensors: Mapping[str, StoredTensor]) -> None:
    """PEFT saves the embeddings if they have been resized, but not the config that says so."""
    for name, module in model.named_modules():
        prefix = f"base_model.model.{name}"
        saved = tensors.get(f"{prefix}.weight") or tensors.get(f"{prefix}.base_layer.weight")
        if not isinstance(module, torch.nn.Embedding) or not saved:
            continue
        if saved.shape[0] != module.num_embeddings and module is model.get_input_embeddings():
            with torch.device("meta"):
                model.resize_token_embeddings(saved.shape[0], mean_resizing=False)
            return


def _add_adapter(model: Any, directory: Path) -> Any:
    import peft

    config: Any = peft.PeftConfig.from_pretrained(str(directory))
    config.inference_mode = False
    config.base_model_name_or_path = model.name_or_path or None
    with torch.device("meta"):
        return peft.get_peft_model(model, config, low_cpu_mem_usage=True)
