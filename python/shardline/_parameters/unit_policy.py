"""Selects the modules that become units."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn
from torch.nn.parameter import is_lazy

from shardline import _native
from shardline._utils.model_attributes import get_block_class_names

_SMALL_BLOCK_BYTES = 256 * 1024  # All-gathering less takes longer than computing with it.


def select_unit_modules(model: nn.Module, config: _native.Config) -> set[nn.Module]:
    if config.units:
        return _match_modules(model, config.units)
    # Small blocks join the root unit, up to one bucket's worth.
    blocks, available_bytes = set(), config.bucket_size
    for block in _find_repeated_blocks(model):
        size = sum(p.numel() * p.element_size() for p in block.parameters() if not is_lazy(p))
        if size <= min(available_bytes, _SMALL_BLOCK_BYTES):
            available_bytes -= size
        else:
            blocks.add(block)
    return blocks


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_callable(module: nn.Module) -> bool:
    """The wrapper that torch.compile returns has a forward of its own, but its class has none."""
    has_forward = "forward" in vars(module) or type(module).forward is not nn.Module.forward
    return has_forward and _has_parameters(module)


def _find_repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that the model names as its blocks, or that are in a list."""
    class_names = {name for module in model.modules() for name in get_block_class_names(module)}

    def find_blocks(module: nn.Module) -> Iterator[nn.Module]:
        is_list = isinstance(module, nn.ModuleList | nn.Sequential)
        for child in module.children():
            if (is_list or type(child).__name__ in class_names) and _is_callable(child):
                yield child
            else:
                yield from find_blocks(child)

    return list(dict.fromkeys(find_blocks(model)))


def _match_modules(model: nn.Module, patterns: Sequence[str]) -> set[nn.Module]:
    """A pattern is a class name, or a module's name in which * matches any text but a dot."""

    def matches(pattern: str, name: str, module: nn.Module) -> bool:
        if any(pattern == cls.__name__ for cls in type(module).__mro__):
            return True
        return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)

    candidates = {name: module for name, module in model.named_modules() if _is_callable(module)}
    blocks: set[nn.Module] = set()
    for pattern in patterns:
        matched = [module for name, module in candidates.items() if matches(pattern, name, module)]
        if not matched:
            classes = sorted({type(module).__name__ for module in candidates.values()})
            raise _native.ConfigError(
                f"zero.units: {pattern!r} matches no module that has parameters and a forward. "
                f"Give a name such as 'model.layers.*' or one of the classes {', '.join(classes)}."
            )
        blocks.update(matched)
    return blocks
