"""The class that a parameter has while its values are not resident.

The object stays the same. Its __torch_function__ unshards it for any operation that requires the
values, and restoring the original class leaves no overhead.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import nn

from shardline._parameters.unshard import UnshardManager
from shardline._utils.tensors import accesses_data, iter_tensors
from shardline._utils.torch_private import disable_torch_function


class ShardedParameter(nn.Parameter):
    # Prefixed so as not to hide an attribute of the parameter's original class.
    shardline_manager: ClassVar[UnshardManager]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # Metadata requires no values, nor the dispatch of a parameter's own subclass.
        if not accesses_data(func):
            with disable_torch_function():
                return func(*args, **kwargs)
        parameters = [t for t in iter_tensors((args, kwargs)) if isinstance(t, ShardedParameter)]
        if not parameters:
            return NotImplemented  # It is in a container that cannot be searched; torch raises.
        with _unshard(parameters):
            if func is torch.Tensor.data_ptr:
                cls.shardline_manager.keep_address_valid(parameters[0])
            return func(*args, **kwargs)

    # Parameter's versions of these methods use type(self) outside any torch function.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with _unshard([self]):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _unshard([self]):
            return self.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        with _unshard([self]):
            return repr(self)


def create_sharded_class(
    original: type[nn.Parameter], manager: UnshardManager
) -> type[ShardedParameter]:
    bases = (ShardedParameter,) if original is nn.Parameter else (ShardedParameter, original)
    return type(f"Sharded{original.__name__}", bases, {"shardline_manager": manager})


@contextmanager
def _unshard(parameters: Sequence[ShardedParameter]) -> Iterator[None]:
    by_manager: dict[UnshardManager, list[nn.Parameter]] = {}
    for parameter in parameters:
        by_manager.setdefault(parameter.shardline_manager, []).append(parameter)
    with ExitStack() as stack:
        for manager, managed in by_manager.items():
            stack.enter_context(manager.unshard_for_operation(managed))
        yield
