"""Hugging Face's Trainer, and trainers built on it, with a Shardline engine underneath."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardline.hf.sharding import from_pretrained
    from shardline.hf.trainer import Seq2SeqTrainer, Trainer, TrainerMixin

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin", "from_pretrained"]


def __getattr__(name: str) -> Any:
    """Imports on first use: shardline.from_pretrained is in this package but needs no Trainer."""
    if name not in __all__:
        raise AttributeError(f"module 'shardline.hf' has no attribute {name!r}")
    module_name = "sharding" if name == "from_pretrained" else "trainer"
    return getattr(importlib.import_module(f"shardline.hf.{module_name}"), name)
