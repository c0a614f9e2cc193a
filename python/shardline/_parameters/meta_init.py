"""Parameters and buffers that have no values yet, as on the meta device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from shardline import _native
from shardline._parameters.layout import Layout, Unit
from shardline._utils.model_attributes import get_initializer
from shardline._utils.tensors import DTYPES, create_nan_like
from shardline._utils.torch_private import reset_module_parameters, swap_tensor_impls

_DTYPES_WITH_NAN = {*DTYPES, torch.float64, torch.complex64, torch.complex128}
_UNINITIALIZED_BYTE = 0xA5  # Replaces NaN in the other dtypes.


class MetaTensors:
    """The tensors that were on the meta device. `in` compares by identity."""

    def __init__(self) -> None:
        self._swapped: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._swapped

    def __bool__(self) -> bool:
        return bool(self._swapped)

    def materialize_tensors(self, model: nn.Module) -> None:
        """Moves meta tensors to the CPU, uninitialized. Parameters to be sharded take no memory.

        The objects stay the same, so ties and parameter groups hold.
        """
        for tensor in _iter_module_tensors(model):
            if tensor.is_meta:
                other = _create_uninitialized_like(tensor).requires_grad_(tensor.requires_grad)
                swap_tensor_impls(tensor, other)
                self._swapped[id(tensor)] = tensor, other

    @contextmanager
    def materialize_unless_failed(self, model: nn.Module) -> Iterator[None]:
        """An exception restores the meta tensors, or a retry would use NaN as their values."""
        try:
            self.materialize_tensors(model)
            yield
        except BaseException:
            while self._swapped:
                swap_tensor_impls(*self._swapped.popitem()[1])
            raise


def _create_uninitialized_like(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, nn.Parameter) and tensor.dtype in DTYPES:
        return create_nan_like(tensor, device="cpu").detach()
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.dtype in _DTYPES_WITH_NAN:
        return values.fill_(torch.nan)
    values.view(-1).view(torch.uint8).fill_(_UNINITIALIZED_BYTE)
    return values


def is_uninitialized(tensor: torch.Tensor) -> bool:
    """Whether any element has not been assigned a value."""
    values = tensor.detach()
    if values.numel() == 0:
        return False
    if values.dtype in _DTYPES_WITH_NAN:
        return bool((values.abs() if values.is_complex() else values).max().isnan())
    marked = values.reshape(-1, 1).view(torch.uint8).eq(_UNINITIALIZED_BYTE).all(dim=1)
    may_be_a_value = values.element_size() == 1 and values.dtype is not torch.bool
    return bool(marked.all() if may_be_a_value else marked.any())


@contextmanager
def seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Random numbers in this context come from `seed`, and leave later ones as they would be."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.random.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


@torch.no_grad()
def run_initializers(
    layout: Layout,
    meta_tensors: MetaTensors,
    gather_unit: Callable[[Unit], AbstractContextManager[None]],
) -> None:
    """Runs the modules' initializers, children first, with only a unit and its ancestors unsharded.

    Tensors that had values keep them. A tied parameter keeps those from its first module.
    """
    units = {unit.module: unit for unit in layout.units}
    given = {id(t): t for t in _iter_module_tensors(layout.model) if t not in meta_tensors}
    visited: set[nn.Module] = set()
    seen_ids: set[int] = set()

    def initialize_module(module: nn.Module, initialize: Callable[[nn.Module], None]) -> None:
        direct = list(_iter_module_tensors(module, recurse=False))
        tied = [
            t for t in direct if id(t) in seen_ids and t in meta_tensors and not is_uninitialized(t)
        ]
        seen_ids.update(map(id, direct))
        # An initializer also runs for what it does to children, unless some of those have values.
        all_meta = all(parameter in meta_tensors for parameter in module.parameters())
        if any(t in meta_tensors for t in (_iter_module_tensors(module) if all_meta else direct)):
            with _preserve_values(
                tied + [t for t in _iter_module_tensors(module) if id(t) in given]
            ):
                initialize(module)

    def visit_module(module: nn.Module, parent_initializer: Callable[[nn.Module], None]) -> None:
        if module in visited:
            return
        visited.add(module)
        initialize = get_initializer(module) or parent_initializer
        unit = units.get(module)
        weights = [w for w in unit.weights if w.parameter in meta_tensors] if unit else []
        with gather_unit(unit) if unit and weights else nullcontext():
            for weight in weights:
                weight.parameter.fill_(torch.nan)
            for child in module.children():
                visit_module(child, initialize)
            initialize_module(module, initialize)
            for weight in weights:
                _check_initialized(weight.name, weight.parameter)

    visit_module(layout.model, reset_module_parameters)
    for name, tensor in layout.get_unmanaged_tensors().items():
        if tensor in meta_tensors:
            _check_initialized(name, tensor)


@contextmanager
def _preserve_values(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    copies = [(tensor, tensor.detach().clone()) for tensor in tensors if not tensor.is_sparse]
    try:
        yield
    finally:
        for tensor, values in copies:
            if not torch.equal(tensor, values):  # An expanded buffer cannot be written.
                tensor.copy_(values)


def _iter_module_tensors(module: nn.Module, *, recurse: bool = True) -> Iterator[torch.Tensor]:
    yield from module.parameters(recurse)
    yield from module.buffers(recurse)


def _check_initialized(name: str, tensor: torch.Tensor) -> None:
    if is_uninitialized(tensor):
        raise _native.UsageError(
            f"'{name}' is on the meta device, and nothing initializes it. Give its module a "
            "reset_parameters() method, or create it on the CPU."
        )
