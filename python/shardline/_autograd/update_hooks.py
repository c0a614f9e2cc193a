"""Below stage 3, makes each unit's forward pass wait only for that unit's offloaded update."""

import functools
import os
import weakref
from collections.abc import Iterator

from torch.utils.hooks import RemovableHandle

from shardline._hooks import ModuleHook
from shardline._native import Purpose
from shardline._parameters.unit_state import UnitState, UnitStatus
from shardline._parameters.unshard import UnshardManager


def register_update_hooks(unshard: UnshardManager) -> Iterator[RemovableHandle]:
    """ShardedParameter would do the same, but only for the calls that it intercepts."""
    _get_open_managers().add(unshard)
    for state in unshard.states:
        hook = ModuleHook(functools.partial(_pre_forward, unshard, state))
        yield state.unit.module.register_forward_pre_hook(hook, prepend=True)


def _pre_forward(unshard: UnshardManager, state: UnitState) -> None:
    if state.status is UnitStatus.SHARDED:
        unshard.unshard(state, Purpose.FORWARD)


@functools.cache
def _get_open_managers() -> "weakref.WeakSet[UnshardManager]":
    """A forked child cannot wait for its parent's engine, so updates finish before each fork."""
    managers: weakref.WeakSet[UnshardManager] = weakref.WeakSet()

    def finish_updates() -> None:
        for manager in managers:
            if any(state.status is UnitStatus.SHARDED for state in manager.states):
                manager.unshard_all()

    os.register_at_fork(before=finish_updates)
    return managers
