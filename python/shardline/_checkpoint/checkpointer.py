"""Saves and loads an engine, together with the state that only Python holds.

That state is in these documents, whose names are part of the checkpoint format:

    "model"           The entries of the state dict that the engine does not manage.
    "frozen"          The checksums of those that exclude_frozen_parameters has left out.
    "training"        The parameter groups, the random number generators and pending gradients.
    "extra"           The user's value.
    "experts R of N"  The entries of "model" that belong to the experts of expert-parallel rank R.
"""

from dataclasses import dataclass
from typing import Any

import torch

from shardline import _native
from shardline._checkpoint.exporter import Exporter
from shardline._checkpoint.group_state import GroupState
from shardline._checkpoint.model_state import ModelState
from shardline._checkpoint.random_state import get_rng_state, seed_from_rng_state, set_rng_state
from shardline._checkpoint.serialization import Serializer, decode_document
from shardline._parameters.layout import Layout
from shardline._utils.error_scope import collective_error_scope
from shardline._utils.paths import Directory, to_path
from shardline._utils.progress import show_progress


@dataclass(frozen=True)
class LoadedState:
    """The decoded documents of a checkpoint. A C++ program saves none, so each may be empty."""

    report: _native.LoadReport
    model_entries: dict[str, Any]
    training: dict[str, Any]
    extra: Any


class Checkpoints:
    """save() and load() are collective, and raise on all ranks or on none."""

    def __init__(
        self,
        native: _native.Engine,
        layout: Layout,
        optimizer: torch.optim.Optimizer,
        device: torch.device,
        exporter: Exporter,
    ) -> None:
        self._native = native
        self._device = device
        self._group_state = GroupState(optimizer, layout)
        self._model_state = ModelState(native, layout)
        self._exporter = exporter
        self._rank = native.rank()
        self._last_save: _native.SaveHandle | None = None

    def save(
        self,
        directory: Directory,
        extra: object,
        gradient_state: object,
        *,
        blocking: bool,
        exclude_frozen_parameters: bool,
    ) -> _native.SaveHandle:
        """See Engine.save. load() returns `gradient_state` as `training["gradients"]`."""
        serializer = Serializer()
        with collective_error_scope(self._native, "preparing for save()"):
            path = to_path(directory)
            state_dict = self._model_state.get_state_dict()
            saved_entries = state_dict
            if exclude_frozen_parameters:
                saved_entries = self._model_state.exclude_frozen(serializer, state_dict)
            self._model_state.serialize(serializer, saved_entries)
            training = {**self._group_state.state_dict(), "random": get_rng_state(self._device)}
            training["gradients"] = gradient_state
            serializer.add_document(
                "training", serializer.encode_value(training, "a parameter group")
            )
            serializer.add_document("extra", serializer.encode_value(extra, "extra"))
        layout, adapter_names = self._exporter.create_checkpoint_layout(
            serializer, state_dict.keys() - saved_entries.keys()
        )
        retained_frozen = None
        if exclude_frozen_parameters:
            retained_frozen = adapter_names | self._model_state.list_retained_names()
        with show_progress("Saving", enabled=blocking and self._rank == 0) as on_progress:
            self._last_save = self._native.save(
                path, serializer.attachments, layout, on_progress, blocking, retained_frozen
            )
        return self._last_save

    def compute_frozen_checksums(self) -> dict[str, int]:
        checksums = self._native.compute_frozen_checksums()
        return {w.name: checksums[w.index] for w in self._model_state.list_excluded_weights()}

    def wait_for_save(self) -> None:
        """Raises the error of the last save, unless that has been raised before."""
        if (save := self._last_save) and (not save.done() or save.has_unreported_error()):
            save.wait()

    def load(self, directory: Directory, *, weights_only: bool) -> LoadedState:
        """Loads the native engine's state. restore() must follow.

        Raises:
            CheckpointError: The checkpoint is missing, corrupt, or of another model.
        """
        state_dict = self._model_state.get_state_dict()
        states: list[LoadedState] = []

        # This runs inside the native call, before anything changes, and cannot call the engine.
        def decode_attachments(
            attachments: dict[str, bytearray], report: _native.LoadReport
        ) -> None:
            model_entries, checksums, training, extra = (
                decode_document(name, attachments) if name in attachments else None
                for name in ("model", "frozen", "training", "extra")
            )
            model_entries = model_entries or {}
            if not report.has_same_world_size and self._model_state.experts_name in attachments:
                model_entries |= decode_document(self._model_state.experts_name, attachments)
            self._model_state.validate(
                state_dict,
                model_entries,
                checksums or {},
                directory,
                allows_missing=report.omits_frozen,
            )
            self._model_state.validate_frozen((training or {}).get("assumed_frozen", ()), directory)
            states.append(LoadedState(report, model_entries, training or {}, extra))

        with show_progress("Loading", enabled=self._rank == 0) as on_progress:
            self._native.load(to_path(directory), decode_attachments, on_progress, weights_only)
        return states[0]

    def restore(self, state: LoadedState, *, weights_only: bool, uses_base_lr: bool) -> None:
        """Restores the Python state. For `uses_base_lr`, see GroupState.load_state_dict."""
        if state.model_entries:
            self._model_state.load_entries(state.model_entries, self._model_state.get_state_dict())
        if weights_only or not state.training:
            return
        self._group_state.load_state_dict(state.training, uses_base_lr=uses_base_lr)
        if "random" not in state.training:  # An imported checkpoint has no generator state.
            return
        if state.report.has_same_world_size:
            set_rng_state(state.training["random"], self._device)
        else:
            seed_from_rng_state(state.training["random"], self._rank)
