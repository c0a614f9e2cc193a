"""Exports an engine's model."""

import tempfile
import warnings
from collections.abc import Set
from contextlib import ExitStack
from pathlib import Path

import torch

from shardline import _native
from shardline._checkpoint.export.native_layout import create_native_layout, find_streamed_weights
from shardline._checkpoint.export.parameter_service import ParameterService
from shardline._checkpoint.export.trace import SaveOptions, Trace, open_work_directory, trace_save
from shardline._checkpoint.export.validation import is_adapter_export, validate_local_experts
from shardline._checkpoint.serialization import Serializer
from shardline._parameters.layout import Layout
from shardline._parameters.manager import ParameterManager
from shardline._parameters.weight import Weight
from shardline._utils.error_scope import collective_error_scope
from shardline._utils.paths import Directory, to_path
from shardline._utils.progress import show_progress
from shardline._utils.tensors import DTYPES


class Exporter:
    """All methods are collective."""

    def __init__(
        self, native: _native.Engine, layout: Layout, parameters: ParameterManager
    ) -> None:
        self._native = native
        self._layout = layout
        self._service = ParameterService(native, layout, parameters)
        self._rank = native.rank()

    def export(
        self, directory: Directory, dtype: torch.dtype | None, options: SaveOptions | None = None
    ) -> None:
        """Writes the files that the model's save function would write, atomically.

        Args:
            directory: All ranks must have access to it.
            dtype: The dtype of the exported parameters. None keeps each parameter's own.
            options: By default, the model's library saves all of it.

        Raises:
            UsageError: `dtype` is not supported, or the export would differ from the live model.
            CheckpointError: The files could not be written, or another rank failed.
        """
        with ExitStack() as cleanup:
            with collective_error_scope(self._native, "preparing for export()"):
                if dtype is not None and dtype not in DTYPES:
                    raise _native.UsageError(
                        f"dtype is {dtype!r}, but must be torch.float32, bfloat16, float16 or None."
                    )
                path = work_directory = to_path(directory)
                validate_local_experts(self._layout)
                if self._rank == 0:
                    work_directory = cleanup.enter_context(open_work_directory(path))
            self._write_export(path, work_directory, dtype, options or SaveOptions())
        # A barrier.
        self._native.propagate_error("removing the temporary files of an export", None)

    def create_checkpoint_layout(
        self, serializer: Serializer, excluded_keys: Set[str]
    ) -> tuple[_native.ExportLayout | None, set[str]]:
        """Describes the export that `shardline export` makes of the checkpoint in `serializer`.

        Args:
            serializer: Rank 0 attaches the export's files to it.
            excluded_keys: The entries of the state dict that must not be attached.

        Returns:
            The layout on rank 0. None on other ranks, and after a failure, of which all ranks warn.
            If the export is an adapter, also the names of its parameters, on all ranks.
        """
        layout = None
        adapter_weights: set[Weight] = set()

        def trace_checkpoint() -> _native.ExportLayout:
            trace = self._trace_checkpoint()
            if is_adapter_export(trace.weight_files):
                adapter_weights.update(find_streamed_weights(trace))
            return create_native_layout(trace, self._layout, serializer, excluded_keys)

        try:
            layout = self._service.run_on_rank_zero(
                "describing the checkpoint's export", trace_checkpoint
            )
        except _native.CommError:
            raise
        except Exception as error:  # A failure of the model's library must not prevent the save.
            warnings.warn(
                f"An export of this checkpoint will have only the parameters, under their names in "
                f"the model: {error}",
                stacklevel=4,
            )
        return layout, set(self._broadcast_names(adapter_weights))

    def _write_export(
        self, path: Path, work_directory: Path, dtype: torch.dtype | None, options: SaveOptions
    ) -> None:
        serializer = Serializer()
        streamed_weights: set[Weight] = set()

        def trace_export() -> _native.ExportLayout:
            try:
                trace = trace_save(
                    self._layout, self._service, options, work_directory, is_checkpoint=False
                )
            except OSError as error:
                raise _native.CheckpointError(f"Cannot export to '{path}': {error}") from error
            if dtype is not None and not trace.weight_files:
                raise _native.UsageError(
                    f"dtype is {dtype}, but the model's save function writes its weights in a "
                    "format that Shardline cannot convert. Pass dtype=None."
                )
            streamed_weights.update(find_streamed_weights(trace))
            return create_native_layout(trace, self._layout, serializer)

        layout = self._service.run_on_rank_zero("running the model's save function", trace_export)
        # The other ranks learn from their layout only which shards to write.
        names = self._broadcast_names(streamed_weights)
        peer_items = [_native.ExportItem(name, name, 0, []) for name in names]
        peer_layout = _native.ExportLayout(False, peer_items, {})
        native_dtype = None if dtype is None else DTYPES[dtype]
        with show_progress("Exporting", enabled=self._rank == 0) as on_progress:
            self._native.export(
                path, native_dtype, serializer.attachments, layout or peer_layout, on_progress
            )

    def _trace_checkpoint(self) -> Trace:
        validate_local_experts(self._layout)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            trace = trace_save(
                self._layout, self._service, SaveOptions(), Path(directory), is_checkpoint=True
            )
        files = trace.other_files.items()
        trace.other_files = {path: data for path, data in files if _native.is_data_file(path)}
        return trace

    def _broadcast_names(self, selected: set[Weight]) -> list[str]:
        """Returns the names of the weights that rank 0 has selected."""
        weights = self._layout.weights
        flags = [int(weight in selected) for weight in weights]
        flags = self._native.all_reduce_max("listing the weights of an export", flags)
        return [weight.name for weight, flag in zip(weights, flags, strict=True) if flag]
