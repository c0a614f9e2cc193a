"""Makes a sharded model look like a plain one to its save function."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shardline._checkpoint.export.patching import Patches
from shardline._hooks import InertHook, ModuleHook
from shardline._parameters.layout import Layout
from shardline._parameters.weight import Weight
from shardline._utils.torch_private import (
    get_child_table,
    get_hook_tables,
    get_parameter_table,
    unwrap_compiled,
)


@contextmanager
def substitute_parameters(
    layout: Layout, create_parameter: Callable[[Weight], nn.Parameter]
) -> Iterator[nn.Module]:
    """Yields the model with other parameters, without the engine's hooks and torch.compile.

    The save function runs on one rank, so the training modes of the modules and the states of the
    random number generators are restored too.
    """
    with Patches() as patches:
        patches.enter_context(torch.inference_mode(False))
        patches.enter_context(torch.no_grad())
        substitutes = {id(weight.parameter): create_parameter(weight) for weight in layout.weights}
        gpus = {tensor.device for tensor in substitutes.values() if tensor.is_cuda}
        patches.enter_context(torch.random.fork_rng(list(gpus)))
        patches.callback(random.setstate, random.getstate())
        training_modes = {module: module.training for module in layout.model.modules()}
        patches.callback(_restore_training_modes, training_modes)

        for module in training_modes:
            parameters, children = get_parameter_table(module), get_child_table(module)
            for name, parameter in parameters.items():
                if id(parameter) in substitutes:
                    patches.set_item(parameters, name, substitutes[id(parameter)])
            for name, child in children.items():
                if child is not None and (original := unwrap_compiled(child)) is not child:
                    patches.set_item(children, name, original)
            for hooks in get_hook_tables(module):
                for key, hook in hooks.items():
                    if isinstance(hook, ModuleHook):
                        patches.set_item(hooks, key, InertHook())
        yield unwrap_compiled(layout.model)


def _restore_training_modes(training_modes: dict[nn.Module, bool]) -> None:
    for module, is_training in training_modes.items():
        if module.training != is_training:
            module.training = is_training
