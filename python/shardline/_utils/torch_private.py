"""Every use of a private name of torch."""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from shardline import _native

SavedTensorHookPair = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

# Autograd


def queue_backward_callback(callback: Callable[[], None]) -> None:
    """Calls `callback` when the running backward pass ends, or drops it if that pass raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def get_backward_id() -> int | None:
    """Identifies the backward pass that this thread runs, if any. A nested pass has its own id."""
    task_id = torch._C._current_graph_task_id()
    return None if task_id == -1 else task_id


def get_next_sequence_number() -> int:
    """Each thread numbers the autograd nodes that it creates. Backward runs the highest first."""
    return torch._C._autograd._get_sequence_nr()


def get_sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def iter_leaf_nodes(root: torch.Tensor) -> Iterator[tuple[Any, torch.Tensor]]:
    """Yields each AccumulateGrad node in the graph of `root`, with its leaf tensor."""
    stack: list[Any] = [root.grad_fn] if root.grad_fn is not None else []
    visited = set(stack)
    while stack:
        node = stack.pop()
        if isinstance(node, torch._C._functions.AccumulateGrad):
            yield node, node.variable
        for next_node, _ in node.next_functions:
            if next_node is not None and next_node not in visited:
                visited.add(next_node)
                stack.append(next_node)


def is_saved_in_graph(leaf: torch.Tensor) -> bool:
    """Whether anything but its Python object and its AccumulateGrad node refers to `leaf`."""
    return hasattr(leaf, "_use_count") and leaf._use_count() > 1 + leaf.requires_grad


def get_post_accumulate_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """The live table of hooks by handle id. They run in the order of insertion."""
    hooks: dict[int, Any] = tensor._post_accumulate_grad_hooks
    return hooks


def get_saved_tensor_hooks() -> SavedTensorHookPair | bool:
    """Returns the active pair of saved-tensor hooks, or False if there is none.

    Returns True if hooks are forbidden, as under torch.func, or active and not retrievable.
    """
    autograd: Any = torch._C._autograd
    if not autograd._saved_tensors_hooks_is_enabled():
        return True
    if hasattr(autograd, "_top_saved_tensors_default_hooks"):
        return autograd._top_saved_tensors_default_hooks(False) or False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are active"):
            return False
    except RuntimeError:
        return True


# Tensors and storages


# These run for each saved tensor and each parameter, so they avoid a Python frame.
get_view_base: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
get_version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
disable_torch_function: Callable[[], AbstractContextManager[None]] = (
    torch._C.DisableTorchFunctionSubclass
)


def increment_versions(tensors: list[Any]) -> None:
    if torch.__version__ >= "2.11":
        torch.autograd.graph.increment_version(tensors)
    else:
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)


def disable_functorch() -> AbstractContextManager[None]:
    """Under torch.func, a new tensor is otherwise a wrapper without storage."""
    context: AbstractContextManager[None] = torch._C._DisableFuncTorch()
    return context


def get_storage_id(tensor: torch.Tensor) -> int:
    """Equal to `cdata` of a StorageWeakRef to the same storage."""
    return int(tensor.untyped_storage()._cdata)


def count_storage_users(tensor: torch.Tensor) -> int:
    """The number of tensors that use the storage of `tensor`."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def lock_storage(reference: StorageWeakRef) -> torch.UntypedStorage | None:
    """Returns the storage, or None if it has been freed."""
    storage_class: Any = torch.UntypedStorage
    storage: torch.UntypedStorage | None = storage_class._new_with_weak_ptr(reference.cdata)
    return storage


def forbid_data_access(storage: torch.UntypedStorage, message: str) -> None:
    """Makes any access to the memory of `storage` raise `message`. Requires torch 2.6."""
    if forbid := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        forbid(storage._cdata, message)


def can_relocate_storage() -> bool:
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def relocate_storage(storage: Any) -> None:
    """Moves `storage`, and so all tensors on it, to a copy of its memory."""
    storage._swap_data_ptr_(storage.clone())


def swap_tensor_impls(first: torch.Tensor, second: torch.Tensor) -> None:
    """Each object keeps its class, its attributes and the weak references to it.

    torch.utils.swap_tensors rejects a tensor with a weak reference, such as an LSTM's weight.
    """
    swap = getattr(torch._C, "_swap_tensor_impl", None)
    if swap is None:
        raise _native.UsageError("A model on the meta device requires torch 2.3 or newer.")
    swap(first, second)


# Tensor subclasses and operators

_Wrapper = TypeVar("_Wrapper", bound="WrapperTensor")
_CLONE, _TO_COPY = torch.ops.aten.clone.default, torch.ops.aten._to_copy.default
_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


class WrapperTensor(torch.Tensor):
    """A tensor without memory. A subclass implements all operators in __torch_dispatch__."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def create_like(cls: type[_Wrapper], like: torch.Tensor, device: torch.device) -> _Wrapper:
        if torch.is_inference_mode_enabled():  # An inference tensor cannot be a view of another.
            with torch.inference_mode(False):
                return cls.create_like(like, device)
        wrapper: _Wrapper = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        return wrapper


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Applies `function` to the tensors in nested lists, tuples and dicts."""
    return tree_map_only(torch.Tensor, function, tree)


def is_view_operator(func: Any) -> bool:
    return bool(func.is_view) or func is _UNSAFE_VIEW


def get_copy_options(func: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any] | None:
    """The dtype, device and memory format of clone() or to(). None for any other operator."""
    if func not in (_CLONE, _TO_COPY) or kwargs.get("layout") not in (None, torch.strided):
        return None
    memory_format = kwargs.get("memory_format") or torch.preserve_format
    return kwargs.get("dtype"), kwargs.get("device"), memory_format


def get_written_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operator `func` modifies."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


# Modules


def get_parameter_table(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    return module._parameters


def get_child_table(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """Unlike named_children(), this lists a module under each of its names."""
    return module._modules


def get_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """The live tables of the hooks of forward() and state_dict(), by handle id."""
    return module._forward_pre_hooks, module._forward_hooks, module._state_dict_hooks


def unwrap_compiled(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the module that was passed to torch.compile, or else `module`."""
    wrapper_class: Any = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    while isinstance(module, wrapper_class):
        module = module._orig_mod
    return module


def register_state_dict_hook(module: torch.nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """The public equivalent requires torch 2.5."""
    handle: RemovableHandle = module._register_state_dict_hook(hook)
    return handle


def register_load_pre_hook(module: torch.nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """For load_state_dict(). The public equivalent requires torch 2.5."""
    handle: RemovableHandle = module._register_load_state_dict_pre_hook(hook, with_module=True)
    return handle


def reset_module_parameters(module: torch.nn.Module) -> None:
    """Runs the module's own initializer, which is private in nn.MultiheadAttention."""
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if callable(reset):
        reset()


# Other


def enable_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Makes step() of the optimizer's class run the step hooks, as Optimizer.__init__ does."""
    optimizer._patch_step_function()


def skip_compilation(*functions: Callable[..., Any]) -> None:
    """Keeps torch.compile off their own frames. torch.compiler.disable would slow each call."""
    from torch._dynamo.eval_frame import skip_code

    for function in functions:
        skip_code(function.__code__)


def is_future(value: object) -> bool:
    """The futures of collectives and of `.then` are not instances of torch's public class."""
    return isinstance(value, torch._C.Future)


def get_default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
