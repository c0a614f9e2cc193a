"""Random models, configs and call sequences match plain PyTorch.

The seed determines each case. SHARDLINE_SEEDS=1000 runs that many, and `-k seed123-` selects one.
"""

import copy
import functools
import math
import os
import random
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardline
from support.models import Batch, Block, Net, clone_weights, compute_net_loss
from support.ranks import TIERS
from support.reference import DTYPES, ParityHarness, assert_bitwise_equal

SEEDS = range(int(os.environ.get("SHARDLINE_SEEDS", 12)))
CALL_COUNT = 24
BLOCK_CALLS = [nn.Module.__call__] * 3 + [functools.partial(checkpoint, use_reentrant=False)]


def create_random_model(generator):
    width = generator.choice([3, 8, 13, 40, 150])
    model = Net(width=width)
    model.blocks = nn.ModuleList(Block(width) for _ in range(generator.randint(1, 4)))
    if generator.random() < 0.3:
        model.head.weight = model.embed.weight
    if generator.random() < 0.2:
        model.blocks[-1].up.weight = model.blocks[0].up.weight
    model.blocks[0].idle = nn.Parameter(torch.randn(generator.choice([0, 1, 5])))
    for parameter in model.blocks.parameters():
        parameter.requires_grad_(generator.random() < 0.8)
    return model


def create_random_placement(generator, rank, model, numerics):
    """Returns random config sections that must not affect the results."""
    stage = generator.choice([0, 1, 2, 3, 3, 3])
    offload = {
        "optimizer": generator.choice(TIERS),
        "parameters": generator.choice(TIERS) if stage == 3 else "none",
        "overlap": generator.random() < 0.8,
        "gradient_log": generator.random() < 0.8,
    }
    bucket_size = generator.choice(["4KiB", "64KiB", None])
    sections = {
        "zero": {"stage": stage},
        "offload": offload,
        "reducer": {"bucket_size": bucket_size},
    }
    budget_multiplier = generator.choice([None, 1, 1.2, 2, 100])
    if budget_multiplier and {offload["optimizer"], offload["parameters"]} != {"none"}:
        offload["host_memory"] = 1
        with pytest.raises(shardline.ConfigError, match="needs at least") as error_info:
            rank.create_engine(model, **sections, **numerics)
        amount, unit = re.search(r"needs at least ([\d.]+) ?(\w)", str(error_info.value)).groups()
        min_budget = float(amount) * 1024 ** "BKMGT".index(unit.upper())
        offload["host_memory"] = math.ceil(min_budget * budget_multiplier)
    return sections


class RandomRun:
    """Each key of CALL_WEIGHTS is a method that acts on both the engine and the reference.

    All ranks use the same seed, so they make the same calls.
    """

    def __init__(self, rank, seed):
        self.rank = rank
        self.generator = generator = random.Random(seed)
        torch.manual_seed(seed)
        model = create_random_model(generator)
        self.numerics = {
            "precision": generator.choice(list(DTYPES)),
            "max_grad_norm": generator.choice([None, 0.5]),
            "loss_scale": {"type": "fixed", "initial": generator.choice([1, 64])},
        }
        if self.numerics["loss_scale"]["initial"] == 1:
            self.numerics["loss_scale"] = {"type": "none"}
        self.placement = create_random_placement(generator, rank, model, self.numerics)
        self.harness = ParityHarness(rank, model, **self.placement, **self.numerics)
        self.model, self.reference = model, self.harness.reference
        self.saved = None
        self.log = [self.numerics, self.placement]

    @property
    def engine(self):
        return self.harness.engine

    def backward(self):
        blocks = range(len(self.model.blocks))
        block_order = self.generator.choices(blocks, k=self.generator.randint(0, 4))
        loss_fn = functools.partial(
            compute_net_loss, block_order=block_order, call_block=self.generator.choice(BLOCK_CALLS)
        )
        plain_backward = self.reference.loss_scale == 1 and self.generator.random() < 0.3
        self.harness.backward(loss_fn, plain_backward=plain_backward)

    def no_sync(self):
        with self.engine.no_sync():
            self.backward()

    def step(self):
        self.backward()
        self.harness.step()

    def step_without_read(self):
        """No read follows the step, so the next call runs while the update is in flight."""
        gradients = {}
        self.backward()
        for name in self.reference.masters:
            gradients[name] = self.reference.get_gradient(name, self.engine.full_grad(name))
        assert not self.engine.step().skipped
        self.reference.step(gradients)
        self.generator.choice([self.save, self.load, self.synchronize, self.zero_grad])()
        self.harness.assert_state_matches()

    def zero_grad(self):
        target = self.generator.choice([self.model, self.engine.optimizer])
        set_to_none = self.generator.random() < 0.5
        target.zero_grad(set_to_none=set_to_none)
        self.reference.zero_grad(set_to_none=set_to_none, on_optimizer=target is not self.model)

    def overflow(self):
        non_finite_value = self.generator.choice([torch.inf, torch.nan])
        loss_multiplier = (
            non_finite_value
            if self.rank.index == self.generator.randrange(self.rank.world_size)
            else 1
        )
        self.engine.backward(
            compute_net_loss(self.model, Batch(self.rank.index), block_order=[0]) * loss_multiplier
        )
        assert self.engine.step().skipped
        self.reference.backward(functools.partial(compute_net_loss, block_order=[0]), 0)
        self.reference.end_step()

    def evaluate(self):
        tokens = Batch(self.rank.index, 999).create_tokens()
        block_order = self.generator.choices(range(len(self.model.blocks)), k=2)
        with self.generator.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])():
            assert_bitwise_equal(
                self.model(tokens, block_order), self.reference.model(tokens, block_order)
            )

    def write(self):
        name = self.generator.choice(list(self.reference.parameters))
        parameter = self.model.get_parameter(name)
        values = (Batch(0, self.generator.randrange(999)).create_values(*parameter.shape) / 8).to(
            parameter.dtype
        )
        write_method = self.generator.choice(
            ["copy", "data", "assign", "load_state_dict", "rank 0"]
        )
        self.log.append(f"{write_method} {name}")
        with torch.no_grad():
            if write_method == "copy":
                parameter.copy_(values)
            elif write_method == "data":
                parameter.data.copy_(values)
            elif write_method == "assign":
                parameter.data = values.clone()
            elif write_method == "load_state_dict":
                self.model.load_state_dict({name: values}, strict=False)
            else:
                with self.engine.gathered(name, write=True):
                    parameter.copy_(values + self.rank.index)
        self.reference.parameters[name].data.copy_(values)
        if name in self.reference.masters:
            assert_bitwise_equal(self.engine.full_state(name)["master"], values.float())
            self.reference.masters[name].copy_(values)

    def gathered(self):
        names = self.generator.sample(list(self.reference.parameters), 2)
        with self.engine.gathered(self.generator.choice([names, None])):
            if self.rank.index == self.generator.randrange(self.rank.world_size):
                for name in names:
                    actual = self.model.get_parameter(name).detach().clone()
                    assert_bitwise_equal(actual, self.reference.parameters[name].detach())

    def full_state(self):
        self.harness.assert_state_matches()

    def synchronize(self):
        self.engine.synchronize()

    def save(self):
        self.engine.save(self.rank.directory / "saved", extra=len(self.log))
        reference = self.reference
        state = reference.masters, reference.optimizer.state_dict(), reference.copy_gradients()
        self.saved = len(self.log), clone_weights(self.reference.model), *copy.deepcopy(state)

    def load(self):
        if self.saved is None:
            return
        extra, weights, masters, optimizer, gradients = self.saved
        assert self.engine.load(self.rank.directory / "saved") == extra
        for name, values in weights.items():
            self.reference.parameters[name].data.copy_(values)
        for name, values in masters.items():
            self.reference.masters[name].copy_(values)
        self.reference.optimizer.load_state_dict(copy.deepcopy(optimizer))
        self.reference.restore_gradients(gradients)
        self.harness.assert_state_matches()

    def resume_with_new_placement(self):
        self.save()
        self.engine.close(gather=True)
        assert_bitwise_equal(clone_weights(self.model), clone_weights(self.reference.model))
        self.placement = create_random_placement(
            self.generator, self.rank, self.model, self.numerics
        )
        self.log.append(self.placement)
        self.harness.engine = self.rank.create_engine(self.model, **self.placement, **self.numerics)
        self.load()

    def check_budget(self):
        budget = self.placement["offload"].get("host_memory", math.inf)
        assert self.engine.stats()["ram_bytes"] <= budget


CALL_WEIGHTS = {
    **{
        "backward": 3,
        "no_sync": 2,
        "step": 4,
        "step_without_read": 2,
        "zero_grad": 1,
        "overflow": 1,
    },
    **{"evaluate": 2, "write": 3, "gathered": 1, "full_state": 1, "synchronize": 1},
    **{"save": 1, "load": 1, "resume_with_new_placement": 0.5},
}


@pytest.mark.needs("torch>=2.3")
@pytest.mark.parametrize(
    ("rank", "seed"),
    [(random.Random(f"ranks {seed}").choice([1, 2, 2, 3, 4]), seed) for seed in SEEDS],
    indirect=["rank"],
    ids=[f"seed{seed}-calls" for seed in SEEDS],
)
def test_random_call_sequence_matches_reference(rank, seed):
    run = RandomRun(rank, seed)
    try:
        for method_name in [
            *run.generator.choices(list(CALL_WEIGHTS), CALL_WEIGHTS.values(), k=CALL_COUNT),
            "step",
        ]:
            run.log.append(method_name)
            getattr(run, method_name)()
            run.check_budget()
    except Exception as error:
        raise AssertionError(f"On {rank.world_size} ranks, after {run.log}") from error
