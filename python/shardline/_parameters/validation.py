"""Compares the live module tree with the one that the engine was created for."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from shardline import _native
from shardline._parameters.layout import Layout
from shardline._utils.torch_private import get_child_table, get_parameter_table


def are_identical(actual: Iterable[object], expected: list[object]) -> bool:
    """Compares by identity, since == of tensors is elementwise."""
    items = list(actual)
    return len(items) == len(expected) and all(map(operator.is_, items, expected))


class ModelValidator:
    """Pruning, parametrizations and wrappers keep a parameter under a new name, which is valid."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._added: dict[str, nn.Parameter] = {}
        self._take_snapshot()

    def validate_for_step(self) -> None:
        """Raises if a step would miss a trainable parameter, or update one that was removed."""
        if not are_identical(self._iter_members(), self._members):
            self._compare_parameters()
        for name, parameter in self._added.items():
            if parameter.requires_grad:
                raise _native.UsageError(
                    f"'{name}' was added after the engine was created, so it would not be trained. "
                    "Add it before creating the engine, or call requires_grad_(False) on it."
                )

    def validate_for_checkpoint(self) -> None:
        """Raises if a name under which the engine stores a weight now belongs to another tensor."""
        self._compare_parameters()
        self.validate_for_export()

    def validate_for_export(self) -> None:
        """The same, but parameters may have been removed, as by PEFT's merge_and_unload()."""
        for name, parameter in self._layout.model.named_parameters(remove_duplicate=False):
            weight = self._layout.by_name.get(name)
            if weight is not None and weight.parameter is not parameter:
                raise _native.UsageError(
                    f"'{name}' was replaced after the engine was created, so a checkpoint would "
                    "not hold its values. Restore the original parameter and copy the values into "
                    "it, or create a new engine."
                )

    def _compare_parameters(self) -> None:
        layout = self._layout
        current = dict(layout.model.named_parameters())
        current_ids = set(map(id, current.values()))
        for weight in layout.weights:
            if weight.group is not None and id(weight.parameter) not in current_ids:
                raise _native.UsageError(
                    f"'{weight.name}' was replaced or removed after the engine was created. Copy "
                    "values into it or freeze it instead, or create a new engine."
                )
        known_ids = {*layout.by_id, *map(id, layout.unmanaged.values())}
        self._added = {name: p for name, p in current.items() if id(p) not in known_ids}
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        self._tables: list[Mapping[str, object]] = [
            table
            for module in self._layout.model.modules()
            for table in (get_parameter_table(module), get_child_table(module))
        ]
        self._members = list(self._iter_members())

    def _iter_members(self) -> Iterator[object]:
        return itertools.chain.from_iterable([table.values() for table in self._tables if table])
