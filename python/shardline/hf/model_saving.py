"""The Trainer's save_model()."""

import shutil
from pathlib import Path
from typing import Any

from shardline._checkpoint.export.adapters import unwrap_unloaded_model
from shardline._checkpoint.export.patching import Patches
from shardline._checkpoint.export.trace import SaveOptions
from shardline._utils.paths import to_path
from shardline._utils.torch_private import unwrap_compiled

_MODEL_CARD_NAME = "README.md"


def save_model(trainer: Any, output_directory: str, *, skips_weights: bool) -> None:
    """A collective call. With `skips_weights` it writes only the other files."""
    directory = to_path(output_directory)

    def save_on_rank_zero(staging_directory: Path) -> None:
        if (directory / _MODEL_CARD_NAME).is_file():  # PEFT updates an existing card.
            shutil.copyfile(directory / _MODEL_CARD_NAME, staging_directory / _MODEL_CARD_NAME)
        with Patches() as patches:
            model = unwrap_unloaded_model(unwrap_compiled(trainer.model))
            patches.set_attribute(trainer, "model", model)
            # The other ranks are serving parameters, and would never reach a barrier.
            patches.set_attribute(trainer.accelerator, "wait_for_everyone", lambda: None)
            trainer.write_model_files(str(staging_directory))

    options = SaveOptions(
        save_on_rank_zero,
        saves_full_model=not trainer.has_custom_save(),
        omits_weights=skips_weights,
    )
    trainer.engine.export_with(directory, options)
