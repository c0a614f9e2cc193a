"""Operations that PyTorch programs apply to a model, its gradients and its optimizer.

Each operation takes a TrainingRun, so that it applies both to an engine and to plain PyTorch.
"""

import collections
import copy
import functools

import torch
from torch import nn
from torch.nn.utils import prune

from support.models import Batch, Net, clone_weights, compute_net_loss
from support.ranks import DEFAULTS


class TrainingRun:
    """Plain PyTorch computes the mean loss of all ranks in one process."""

    def __init__(self, model, optimizer, rank_indices):
        self.model = model
        self.optimizer = optimizer
        self.observed = []  # Tensors that the program keeps, to be compared at the end.
        self.second_optimizer = torch.optim.SGD([model.blocks[2].up.bias], lr=0.1, momentum=0.5)
        self._rank_indices = rank_indices
        self._batch_count = 0

    def compute_loss(self, loss_fn=compute_net_loss):
        self._batch_count += 1
        losses = [
            loss_fn(self.model, Batch(rank, self._batch_count)) for rank in self._rank_indices
        ]
        return sum(losses) / len(losses)

    def backward(self, loss_fn=compute_net_loss):
        self.compute_loss(loss_fn).backward()

    def step(self):
        for optimizer in (self.optimizer, self.second_optimizer):
            optimizer.step()
            optimizer.zero_grad()

    def train(self):
        self.backward()
        self.step()


class OperationHarness:
    def __init__(self, rank, stage, tier="none", before_engine=()):
        def create_optimizer(model):
            grouped = [p for name, p in model.named_parameters() if name != "blocks.2.up.bias"]
            groups = [{"params": grouped[:3]}, {"params": grouped[3:], "lr": 0.02}]
            return torch.optim.AdamW(groups, **DEFAULTS["optimizer"])

        model = Net()
        model.average = nn.Parameter(torch.zeros_like(model.head.bias), requires_grad=False)
        plain_model = copy.deepcopy(model)
        optimizer = create_optimizer(model)
        self.actual = TrainingRun(model, optimizer, [rank.index])
        self.expected = TrainingRun(
            plain_model, create_optimizer(plain_model), range(rank.world_size)
        )
        self.apply(*before_engine)
        zero = {"stage": stage, "units": ["blocks.*"]}
        self.engine = rank.create_engine(model, stage, tier, torch_optimizer=optimizer, zero=zero)

    def apply(self, *operations):
        for operation in operations:
            for run in (self.actual, self.expected):
                operation(run)

    def assert_equal(self):
        results = [(clone_weights(run.model), run.observed) for run in (self.actual, self.expected)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


def backward_with_separate_penalty(run):
    loss, penalty = run.compute_loss(), run.model.head.weight.square().sum()
    penalty = penalty + run.model.blocks[1].up.weight.square().sum()
    loss.backward()
    penalty.backward()


def backward_twice_through_a_submodule(run):
    output = run.model.blocks[0].up(torch.ones(13, requires_grad=True).tanh())
    output[0].backward(retain_graph=True)
    output[1].backward()


def backward_through_a_read_inside_identity_hooks(run):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        penalty = run.model.blocks[1].down.weight.square().sum()
    run.backward()
    penalty.backward()


def backward_from_an_intermediate_activation(run):
    activations = []
    block = run.model.blocks[1]
    with block.down.register_forward_hook(
        lambda _module, _args, output: activations.append(output)
    ):
        run.model(Batch().create_tokens())
    activations[0].square().mean().backward()


def differentiate_with_respect_to_an_input(run):
    inputs = torch.ones(13, requires_grad=True)
    run.observed += torch.autograd.grad(run.model.blocks[0](inputs).sum(), inputs)


def differentiate_with_respect_to_a_weight(run):
    loss = compute_net_loss(run.model, Batch())
    run.observed += torch.autograd.grad(loss, [run.model.blocks[1].up.weight])


def evaluate(run):
    with torch.no_grad():
        run.observed.append(run.model(Batch().create_tokens()))


def keep_state_dict(run):
    run.observed.append(run.model.state_dict())


def write_in_place(run):
    with torch.no_grad():
        run.model.blocks[0].up.weight.mul_(0.9)


def write_through_data(run):
    run.model.blocks[1].down.bias.data.add_(0.1)


def assign_data(run):
    weight = run.model.blocks[1].up.weight
    weight.data = weight.data * 0.8


def assign_data_and_keep_both_tensors(run):
    weight = run.model.blocks[0].down.weight
    run.observed += [weight.data, weight.data * 0.7]
    weight.data = run.observed[-1]


def assign_a_flat_vector(run):
    parameters = list(run.model.blocks[1].parameters())
    run.observed.append(nn.utils.parameters_to_vector(parameters).detach())
    nn.utils.vector_to_parameters(run.observed[-1], parameters)


def swap_data_with_a_frozen_parameter(run):
    bias, average = run.model.head.bias, run.model.average
    bias.data, average.data = average.data, bias.data


def swap_data_between_units(run):
    first, second = (block.up.weight for block in run.model.blocks[:2])
    first.data, second.data = second.data, first.data


def alias_a_trained_parameter(run):
    run.model.average.data = run.model.head.bias.data


def swap_parameter_objects(run):
    first, second = (block.down for block in run.model.blocks[:2])
    first.bias, second.bias = second.bias, first.bias


def share_memory(run):
    run.model.share_memory()
    keep_state_dict(run)


def toggle_requires_grad(run):
    weight = run.model.blocks[0].down.bias
    weight.requires_grad_(not weight.requires_grad)


def prune_a_weight(run):
    layer = run.model.blocks[2].down
    prune.custom_from_mask(layer, "weight", torch.eye(*layer.weight.shape) == 0)


def add_a_frozen_parameter(run):
    run.model.constant = nn.Parameter(torch.ones(2), requires_grad=False)


def register_a_tensor_hook(run):
    run.model.head.weight.register_hook(lambda gradient: gradient * 0.5)


def register_a_post_accumulate_hook(run):
    def halve_first_row(parameter):  # Requires the accumulated gradient, not only the last term.
        parameter.grad[0] *= 0.5

    run.model.blocks[1].down.weight.register_post_accumulate_grad_hook(halve_first_row)


def zero_all_gradients(run):
    run.model.zero_grad()


def zero_gradients_in_place_and_skip_a_block(run):
    run.backward()
    for parameter in run.model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()
    run.backward(functools.partial(compute_net_loss, block_order=(0, 2)))
    run.step()


def zero_gradients_in_place_after_a_step(run):
    run.backward()
    run.optimizer.step()
    run.optimizer.zero_grad(set_to_none=False)
    run.backward(functools.partial(compute_net_loss, block_order=(0, 2)))
    run.step()


def differentiate_with_torch_func(run):
    def compute_loss(weights):
        return (
            torch.func.functional_call(run.model, weights, Batch().create_tokens()).square().mean()
        )

    run.observed.append(torch.func.grad(compute_loss)({"head.bias": torch.ones(37)}))


def assign_all_gradients_before_backward(run):
    for parameter in run.model.parameters():
        parameter.grad = torch.full_like(parameter, 0.01) if parameter.requires_grad else None
    run.backward()


def change_hyperparameters(run):
    run.optimizer.param_groups[1].update(lr=0.005, weight_decay=0.3)


def add_a_trainable_parameter(run):
    run.model.blocks[0].up.extra = nn.Linear(2, 2)
    nn.init.ones_(run.model.blocks[0].up.extra.weight)
    nn.init.ones_(run.model.blocks[0].up.extra.bias)


def replace_a_parameter(run):
    run.model.head.bias = nn.Parameter(torch.zeros(37))


def tie_trainable_parameters_through_data(run):
    run.model.blocks[1].up.bias.data = run.model.blocks[0].up.bias.data


def cast_the_model(run):
    run.model.double()


def assign_one_gradient(run):
    run.model.head.bias.grad = torch.ones(37)


def restore_an_earlier_gradient(run):
    run.backward()
    earlier = run.model.head.bias.grad
    run.model.zero_grad()
    run.backward()
    run.model.head.bias.grad = earlier


def modify_an_assigned_gradient_after_backward(run):
    run.model.zero_grad()
    gradient = run.model.head.bias.grad = torch.zeros(37)
    run.backward()
    gradient.data.mul_(2)


def scale_a_gradient(run):
    run.backward()
    run.model.head.bias.grad.mul_(2)


def remove_a_parameter_from_its_group(run):
    run.optimizer.param_groups[1]["params"].pop()


def remove_a_group(run):
    run.optimizer.param_groups = run.optimizer.param_groups[:1]


def clear_optimizer_state(run):
    run.optimizer.state.clear()


def zero_optimizer_state(run):
    for state in run.optimizer.state.values():
        state["exp_avg"].zero_()


def replace_optimizer_state(run):
    run.optimizer.state = collections.defaultdict(dict)


# These behave as in plain PyTorch.
SUPPORTED = [
    backward_with_separate_penalty,
    backward_twice_through_a_submodule,
    backward_through_a_read_inside_identity_hooks,
    backward_from_an_intermediate_activation,
    differentiate_with_respect_to_an_input,
    differentiate_with_respect_to_a_weight,
    evaluate,
    keep_state_dict,
    write_in_place,
    write_through_data,
    assign_data,
    assign_data_and_keep_both_tensors,
    assign_a_flat_vector,
    swap_data_with_a_frozen_parameter,
    swap_data_between_units,
    alias_a_trained_parameter,
    swap_parameter_objects,
    share_memory,
    toggle_requires_grad,
    prune_a_weight,
    add_a_frozen_parameter,
    register_a_tensor_hook,
    register_a_post_accumulate_hook,
    zero_all_gradients,
    zero_gradients_in_place_and_skip_a_block,
    zero_gradients_in_place_after_a_step,
    differentiate_with_torch_func,
    assign_all_gradients_before_backward,
    change_hyperparameters,
]

# After a step and a backward pass, each raises with this message by the end of the next step.
REJECTED = {
    add_a_trainable_parameter: r"'blocks\.0\.up\.extra\.weight' was added",
    replace_a_parameter: r"'head\.bias' was replaced",
    tie_trainable_parameters_through_data: r"'blocks\.0\.up\.bias' and 'blocks\.1\.up\.bias'",
    cast_the_model: r"was changed from torch\.float32|is sharded inside the engine",
    assign_one_gradient: r"'head\.bias' was cleared or set by hand",
    restore_an_earlier_gradient: r"'head\.bias' was cleared or set by hand",
    modify_an_assigned_gradient_after_backward: r"'head\.bias' was modified after backward",
    scale_a_gradient: r"gradient of 'head\.bias' is sharded",
    remove_a_parameter_from_its_group: "parameters of group 1 have changed",
    remove_a_group: "has 1 parameter groups",
    clear_optimizer_state: r"optimizer\.state",
    zero_optimizer_state: r"optimizer\.state",
    replace_optimizer_state: r"optimizer\.state",
}
