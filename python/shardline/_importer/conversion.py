"""Identifies the source of an import, and writes the output directory."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from shardline import _native
from shardline._importer.deepspeed_source import is_deepspeed_directory, read_deepspeed_checkpoint
from shardline._importer.torch_file import open_torch_file
from shardline._importer.trainer_source import (
    OPTIMIZER_FILE,
    SCHEDULER_FILE,
    TRAINER_STATE,
    read_trainer_checkpoint,
)
from shardline._importer.training_state import TrainingState
from shardline._importer.writer import write_checkpoint

_TRAINER_SUBDIRECTORY = "shardline"
# The names that an interrupted import may leave in its output directory.
_OUTPUT_NAMES = re.compile(
    r"(latest|trainer_state\.json|rng_state(_\d+)?\.pth)(\.partial)?|shardline|state-[0-9a-f]{16}-.*"
)


def import_checkpoint(
    source: Path, directory: Path, model_name: str | None = None, frozen: Sequence[str] = ()
) -> TrainingState:
    """Converts the checkpoint in `source`, which it does not modify.

    Args:
        source: A DeepSpeed checkpoint, with or without its tag, or a Trainer's `checkpoint-N`.
        directory: The output directory. It must be new or empty.
        model_name: For a stock Trainer, replaces config.json or the adapter's base model.
        frozen: For a stock Trainer, shell patterns for the parameters that were frozen.

    Returns:
        The description of the imported state.

    Raises:
        CheckpointError: The import failed, and left no files.
        UsageError: `model_name` or `frozen` does not apply to the source.
    """
    with _translate_errors(source):
        _check_output_directory(directory)
        state = _read_source(source, model_name, frozen)
        if (source / TRAINER_STATE).is_file():
            paths = [source / TRAINER_STATE, *source.glob("rng_state*.pth")]
            with _add_files(directory, {path.name: path.read_bytes() for path in paths}):
                write_checkpoint(state, directory / _TRAINER_SUBDIRECTORY, source)
        else:
            # With this tag, both Engine.load() and load_checkpoint() accept the directory.
            with _add_files(directory, {"latest": b"."}):
                write_checkpoint(state, directory, None)
    return state


def _read_source(source: Path, model_name: str | None, frozen: Sequence[str]) -> TrainingState:
    if not source.is_dir():
        raise _native.CheckpointError(f"'{source}' is not a directory.")
    tag_directory = _native.resolve_checkpoint_directory(source)
    if (tag_directory / "manifest.json").is_file():
        raise _native.CheckpointError(f"'{source}' is a Shardline checkpoint. Load it directly.")
    if is_deepspeed_directory(tag_directory):
        if model_name or frozen:
            raise _native.UsageError(
                "--model and --frozen apply only to a stock Trainer's checkpoint. A DeepSpeed "
                "checkpoint has the parameter names."
            )
        state = read_deepspeed_checkpoint(tag_directory)
        if (source / SCHEDULER_FILE).is_file():  # The Trainer, not DeepSpeed, had the scheduler.
            state.scheduler = open_torch_file(source / SCHEDULER_FILE)
        return state
    if (source / OPTIMIZER_FILE).is_file():
        return read_trainer_checkpoint(source, model_name, frozen)
    raise _native.CheckpointError(
        _native.describe_foreign_format(source)
        or f"'{source}' has neither DeepSpeed's *_optim_states.pt nor a Trainer's optimizer.pt. "
        "Pass a directory with a file 'latest', the directory of a tag, or a checkpoint-N. To "
        "start from weights alone, load them with from_pretrained."
    )


def _check_output_directory(directory: Path) -> None:
    paths = [*directory.glob("*"), *directory.glob(f"{_TRAINER_SUBDIRECTORY}/*")]
    if path := next((path for path in paths if not _OUTPUT_NAMES.fullmatch(path.name)), None):
        raise _native.CheckpointError(
            f"'{directory}' is not empty: it has {path.name!r}. Import into a new directory."
        )


@contextlib.contextmanager
def _add_files(directory: Path, contents: Mapping[str, bytes]) -> Iterator[None]:
    """Writes files before the manifest publishes the checkpoint, and removes them on an error."""
    candidates = (directory / _TRAINER_SUBDIRECTORY, directory, *directory.parents)
    new_directories = [path for path in candidates if not path.exists()]
    try:
        for name, data in contents.items():
            _native.replace_file(directory / name, functools.partial(Path.write_bytes, data=data))
        yield
    except BaseException:
        for name in contents:
            with contextlib.suppress(OSError):
                (directory / name).unlink()
        for path in new_directories:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


@contextlib.contextmanager
def _translate_errors(source: Path) -> Iterator[None]:
    try:
        yield
    except _native.Error:
        raise
    except OSError as error:
        raise _native.CheckpointError(f"Cannot import '{source}': {error}.") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _native.CheckpointError(
            f"The files in '{source}' do not have the expected structure: {error!r}. Load the "
            "checkpoint with a current version of the library that wrote it, and save it again."
        ) from error
