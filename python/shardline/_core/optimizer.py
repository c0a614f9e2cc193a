"""The engine as a torch optimizer."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NoReturn, cast

import torch

from shardline import _native
from shardline._core.param_groups import read_hyperparameters
from shardline._hooks import disable_compilation
from shardline._parameters.validation import are_identical
from shardline._utils.torch_private import enable_step_hooks

ParamGroups = Iterable[torch.Tensor] | Iterable[dict[str, Any]]

_STATE_MESSAGE = (
    "optimizer.state is sharded inside the engine, so it cannot be read or changed. Read it with "
    "engine.full_state(name). To reset it, call close(gather=True) and create a new engine."
)


class _ShardedState(MutableMapping[Any, Any]):
    """Empty until the first step, as in PyTorch. After that, every access raises."""

    is_empty = True

    def __iter__(self) -> Iterator[Any]:
        self._check_is_empty()
        return iter(())

    def __len__(self) -> int:
        self._check_is_empty()
        return 0

    def __contains__(self, _key: object) -> bool:
        return len(self) > 0

    def get(self, _key: Any, default: Any = None) -> Any:
        self._check_is_empty()
        return default

    def __getitem__(self, _key: Any) -> NoReturn:
        raise _native.UsageError(_STATE_MESSAGE)

    def __setitem__(self, _key: Any, _value: Any) -> NoReturn:
        raise _native.UsageError(_STATE_MESSAGE)

    def __delitem__(self, _key: Any) -> NoReturn:
        raise _native.UsageError(_STATE_MESSAGE)

    def _check_is_empty(self) -> None:
        if not self.is_empty:
            raise _native.UsageError(_STATE_MESSAGE)


class EngineOptimizer(torch.optim.Optimizer):
    """Holds the groups' hyperparameters, which the engine reads at each step.

    A schedule in the config multiplies each group's "lr" and does not change it.
    """

    is_closed = False

    def attach(
        self,
        native: _native.Engine,
        config: _native.Config,
        run_step: Callable[[], object],
        zero_grad: Callable[[bool], None],
    ) -> None:
        """Fixes the parameter groups, and directs step() and zero_grad() to an engine."""
        self.is_closed = False
        self._native = native
        self._run_step = disable_compilation(run_step)
        self._zero_grad = zero_grad
        self._decouples_decay = config.decoupled_decay
        self._members = [list(group["params"]) for group in self.param_groups]
        self._sharded_state = _ShardedState()
        self.state = cast(Any, self._sharded_state)

    @property
    def loss_scale(self) -> float:
        """The loss scale of the next backward pass."""
        return self._native.loss_scale()

    def get_hyperparameters(self) -> list[_native.Hyperparameters]:
        """Raises if the program has changed what the engine cannot follow."""
        if self.state is not cast(Any, self._sharded_state):
            assigned, self.state = self.state, cast(Any, self._sharded_state)
            if assigned or not self._sharded_state.is_empty:
                raise _native.UsageError(_STATE_MESSAGE)
        self._check_groups()
        return read_hyperparameters(self.param_groups, decouples_decay=self._decouples_decay)

    def mark_has_state(self) -> None:
        self._sharded_state.is_empty = False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The same as engine.step(), but returns the result of `closure`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._run_step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients since the last step. A step does that too, so this is optional."""
        self._zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise _native.UsageError(
            "An engine's groups are fixed. Pass them all as Engine(..., param_groups=...), and "
            "then turn off requires_grad for those that are to be trained only later."
        )

    def state_dict(self) -> NoReturn:
        raise _native.UsageError(
            "The optimizer's state is sharded inside the engine, so a state_dict would be empty. "
            "Use engine.save(directory), or read it with engine.full_state(name)."
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise _native.UsageError("The engine takes no state_dict. Use engine.load(directory).")

    def __reduce_ex__(self, _protocol: object) -> NoReturn:
        self.state_dict()

    def _check_groups(self) -> None:
        groups = self.param_groups
        if len(groups) != len(self._members):
            raise _native.UsageError(
                f"The optimizer has {len(groups)} parameter groups, but the engine was created "
                f"with {len(self._members)}, and they are fixed. Restore optimizer.param_groups."
            )
        for index, (group, members) in enumerate(zip(groups, self._members, strict=True)):
            parameters = group["params"]
            if not are_identical(parameters, members) and _sort_ids(parameters) != _sort_ids(
                members
            ):
                raise _native.UsageError(
                    f"The parameters of group {index} have changed, but an engine's groups are "
                    "fixed. Restore them, and turn off requires_grad to stop training a parameter."
                )


def convert_optimizer(optimizer: torch.optim.Optimizer) -> EngineOptimizer:
    """Changes the class in place, so that every reference to `optimizer` reaches the engine."""
    if not isinstance(optimizer, EngineOptimizer):
        optimizer.__class__ = _create_engine_class(type(optimizer))
        enable_step_hooks(optimizer)
        if vars(optimizer).pop("step", None):
            # A scheduler has wrapped the previous step(). Creating another one wraps the new one.
            groups, optimizer.param_groups = optimizer.param_groups, []
            torch.optim.lr_scheduler.LambdaLR(optimizer, [])
            optimizer.param_groups = groups
    return cast(EngineOptimizer, optimizer)


def get_optimizer_type(optimizer: torch.optim.Optimizer) -> str:
    """Returns the config's `optimizer.type` for `optimizer`. Raises if no engine can replace it."""
    if isinstance(optimizer, EngineOptimizer) and not optimizer.is_closed:
        raise _native.UsageError("The optimizer belongs to another engine. Close that one first.")
    is_converted = isinstance(optimizer, EngineOptimizer)
    # A subclass may have a step() of its own, which the engine would not run.
    is_supported = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not is_supported and not (is_converted and "amsgrad" in optimizer.defaults):
        raise _native.UsageError(
            f"Shardline does not support the optimizer {type(optimizer).__name__}. Pass "
            "torch.optim.Adam or AdamW, which also replace FusedAdam and DeepSpeedCPUAdam."
        )
    if not is_converted and any(optimizer.state.values()):
        raise _native.UsageError(
            "The optimizer has state, which the engine cannot take over. Pass a new one, and "
            "resume from a checkpoint."
        )
    is_decoupled = optimizer.defaults.get("decoupled_weight_decay", False)
    return "adamw" if is_decoupled or isinstance(optimizer, torch.optim.AdamW) else "adam"


def _create_engine_class(original: type[torch.optim.Optimizer]) -> type[EngineOptimizer]:
    if original is torch.optim.Optimizer:
        return EngineOptimizer
    return type(f"Engine{original.__name__}", (EngineOptimizer, original), {})


def _sort_ids(parameters: Iterable[torch.Tensor]) -> list[int]:
    return sorted(map(id, parameters))
