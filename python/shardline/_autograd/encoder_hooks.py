"""Keeps nn.TransformerEncoder on the fast path that it takes in a plain model.

In evaluation it skips padded positions, and returns zeros there, unless a weight of its first layer
has a __torch_function__, as a ShardedParameter does. So that layer is unsharded beforehand.
"""

import functools
from collections.abc import Iterator

from torch import nn
from torch.utils.hooks import RemovableHandle

from shardline._hooks import ModuleHook
from shardline._parameters.layout import Layout
from shardline._parameters.unit_state import UnitState, UnitStatus
from shardline._parameters.unshard import UnshardManager


def register_encoder_hooks(layout: Layout, unshard: UnshardManager) -> Iterator[RemovableHandle]:
    for module in layout.model.modules():
        if isinstance(module, nn.TransformerEncoder) and module.layers:
            ids = map(id, module.layers[0].parameters())
            states = unshard.get_states(layout.by_id[i] for i in ids if i in layout.by_id)
            # Attention with a nested unit would find a ShardedParameter and reject packed input.
            if len(states) == 1:
                hook = functools.partial(_pre_forward, module, unshard, states[0])
                yield module.register_forward_pre_hook(ModuleHook(hook))


def _pre_forward(encoder: nn.Module, unshard: UnshardManager, first_layer: UnitState) -> None:
    if not encoder.training and first_layer.status is not UnitStatus.UNSHARDED:
        unshard.unshard(first_layer)
