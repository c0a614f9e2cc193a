"""Translates a module tree into the parameters and units of the native engine."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from shardline import _native
from shardline._moe.expert_modules import find_fused_experts, find_local_names
from shardline._parameters.dtype_policy import find_uncast_parameters
from shardline._parameters.unit_policy import select_unit_modules
from shardline._parameters.weight import Weight
from shardline._utils.tensors import DTYPES, find_overlaps
from shardline._utils.torch_private import get_child_table, get_parameter_table


@dataclass(eq=False)
class Unit:
    """A module whose parameters, except those of nested units, are all-gathered together."""

    index: int
    name: str
    module: nn.Module
    parent: "Unit | None"
    weights: list[Weight] = field(default_factory=list)

    def iter_ancestors(self) -> Iterator["Unit"]:
        """Yields this unit, and then each unit that encloses it."""
        unit: Unit | None = self
        while unit is not None:
            yield unit
            unit = unit.parent


class Layout:
    """A tied parameter appears once, in the innermost unit that contains all its users.

    Attributes:
        unmanaged: By name, the parameters whose dtype or layout the engine does not support.
        local_names: The parameters and buffers of experts that differ between ranks.
    """

    def __init__(self, model: nn.Module, config: _native.Config, groups: Mapping[int, int]) -> None:
        """`groups` maps the id of a parameter to the index of its parameter group."""
        self.model = model
        self.units = [Unit(0, type(model).__name__, model, None)]
        self.weights: list[Weight] = []
        self.by_id: dict[int, Weight] = {}
        self.by_name: dict[str, Weight] = {}
        self.unmanaged: dict[str, torch.Tensor] = {}

        self._config = config
        self._groups = groups
        self._unit_modules = select_unit_modules(model, config)
        self._unit_by_module: dict[nn.Module, Unit] = {model: self.units[0]}
        self._visit_module(model, "", self.units[0])
        for weight in self.weights:
            weight.unit.weights.append(weight)
        self._validate()

        local_names = find_local_names(model, config.local_parameters)
        has_experts = config.expert_parallel_size > 1
        self.local_names = local_names if has_experts else set()
        self.expert_modules = find_fused_experts(model, local_names) if has_experts else {}
        for name in self.local_names & self.by_name.keys():
            self.by_name[name].spread = _native.Spread.LOCAL
        for module in self.expert_modules.values():
            for parameter in module.parameters():
                self.by_id[id(parameter)].spread = _native.Spread.SPLIT

    def find_weight(self, key: torch.Tensor | str) -> Weight:
        if isinstance(key, str):
            if weight := self.by_name.get(key):
                return weight
            matches = difflib.get_close_matches(key, self.by_name, n=1, cutoff=0)
            hint = f" The closest match is {matches[0]!r}." if matches else ""
            raise _native.UsageError(f"The engine holds no parameter named {key!r}.{hint}")
        if weight := self.by_id.get(id(key)):
            return weight
        raise _native.UsageError("That tensor is not a parameter that this engine holds.")

    def get_unmanaged_tensors(self) -> dict[str, torch.Tensor]:
        """The buffers and the unmanaged parameters."""
        return {**dict(self.model.named_buffers()), **self.unmanaged}

    def to_native_model(self) -> _native.Model:
        uncast_ids = find_uncast_parameters(self.model, self._config)
        parameters = [
            _native.Parameter(
                weight.name,
                weight.shape,
                DTYPES[weight.parameter.dtype],
                weight.unit.index,
                weight.group,
                id(weight.parameter) in uncast_ids,
                weight.spread,
            )
            for weight in self.weights
        ]
        return _native.Model(parameters, [unit.name for unit in self.units])

    def _visit_module(self, module: nn.Module, path: str, unit: Unit) -> None:
        if module in self._unit_modules and module not in self._unit_by_module:
            self._unit_by_module[module] = Unit(len(self.units), path, module, unit)
            self.units.append(self._unit_by_module[module])
        unit = self._unit_by_module.get(module, unit)
        prefix = f"{path}." if path else ""
        for key, parameter in get_parameter_table(module).items():
            if parameter is not None:
                self._add_parameter(prefix + key, parameter, unit)
        for key, child in get_child_table(module).items():
            if child is not None:
                self._visit_module(child, prefix + key, unit)

    def _add_parameter(self, name: str, parameter: nn.Parameter, unit: Unit) -> None:
        if weight := self.by_id.get(id(parameter)):
            ancestors = list(unit.iter_ancestors())
            weight.unit = next(u for u in weight.unit.iter_ancestors() if u in ancestors)
            self.by_name[name] = weight
            return

        if nn.parameter.is_lazy(parameter):
            raise _native.UsageError(
                f"Parameter '{name}' has no shape yet. Run one forward pass before creating the "
                "engine."
            )
        group = self._groups.get(id(parameter))
        if parameter.dtype in DTYPES and parameter.layout is torch.strided:
            weight = Weight(len(self.weights), name, parameter, unit, group)
            self.weights.append(weight)
            self.by_id[id(parameter)] = self.by_name[name] = weight
        elif group is not None and parameter.requires_grad:
            raise _native.UsageError(
                f"Parameter '{name}' is {parameter.dtype} and {parameter.layout}. Make it dense "
                "fp32, bf16 or fp16, or freeze it."
            )
        else:
            self.unmanaged[name] = parameter

    def _validate(self) -> None:
        unmanaged_ids = set(map(id, self.get_unmanaged_tensors().values()))
        if self._groups.keys() - self.by_id.keys() - unmanaged_ids:
            raise _native.UsageError(
                "param_groups has a tensor that is not a parameter of the model. Put all that you "
                "train in one module, such as an nn.ModuleDict, and pass that."
            )
        for names in find_overlaps({weight.name: weight.parameter for weight in self.weights}):
            if any(self.by_name[name].group is not None for name in names):
                raise _native.UsageError(
                    f"'{names[0]}' and '{names[1]}' are two parameters in the same memory. "
                    "To tie them, assign one Parameter to both modules; otherwise clone one."
                )
        for unit in self.units:
            if isinstance(unit.module, getattr(torch.jit, "ScriptModule", ())):
                raise _native.UsageError(
                    f"'{unit.name}' is TorchScript, which takes no hooks. Pass the plain module."
                )
