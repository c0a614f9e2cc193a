"""The built-in compression hooks on real models. tests/cpp/reducer checks their arithmetic."""

import copy

import pytest
import torch

from support.models import Batch, Net, clone_weights, compute_language_loss, compute_net_loss
from support.reference import ParityHarness, train
from support.transformers_models import create_mixtral

LOW_RANK = {"rank": 4, "start_step": 1, "min_compression_rate": 1}
HOOKS = {
    "fp16": {},
    "bf16": {},
    "int8_per_tensor": {},
    "int8_per_channel": {},
    "powersgd": LOW_RANK,
    "batched_powersgd": LOW_RANK,
}


def create_reducer_config(hook, **options):
    return {"bucket_size": "64KiB", "hook": {"type": hook, **HOOKS.get(hook, {}), **options}}


@pytest.mark.ranks(2)
def test_each_hook_approaches_uncompressed_loss_and_sends_fewer_bytes(rank):
    initial_model = Net(width=32)

    def train_with_hook(hook):
        model = copy.deepcopy(initial_model)
        engine = rank.create_engine(
            model, 0, zero={"units": "Block"}, reducer=create_reducer_config(hook)
        )
        for _ in range(40):
            engine.backward(loss := compute_net_loss(model, Batch(rank.index)))
            engine.step()
        rank.assert_equal_across_ranks(clone_weights(model))
        return loss.item(), engine.stats()["sent_bytes"]

    initial_loss = compute_net_loss(initial_model, Batch(rank.index)).item()
    exact, uncompressed_bytes = train_with_hook("all_reduce")
    assert exact < 0.2 * initial_loss
    for hook in HOOKS:
        loss, sent_bytes = train_with_hook(hook)
        # A bucket reshaped into one matrix has less low-rank structure, so it converges more
        # slowly.
        assert abs(loss - exact) < (0.15 if hook == "batched_powersgd" else 0.05) * initial_loss, (
            hook
        )
        assert sent_bytes < 0.6 * uncompressed_bytes, hook


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("hook", "options", "stage", "tolerance"),
    [
        ("int8_per_channel", {}, 0, 0.02),
        ("int8_per_tensor", {}, 3, 0.05),
        # At full rank the approximation is lossless.
        ("powersgd", {"rank": 256, "start_step": 0, "min_compression_rate": 0}, 2, 1e-3),
    ],
)
def test_expert_gradients_are_compressed_in_expert_data_parallel_group(
    rank, hook, options, stage, tolerance
):
    sections = {"experts": {"parallel_size": 2}, "reducer": create_reducer_config(hook, **options)}
    harness = ParityHarness(
        rank, create_mixtral(), stage, "cpu", loss_fn=compute_language_loss, **sections
    )
    harness.backward()
    for name in harness.reference.masters:
        actual, exact = harness.engine.full_grad(name), harness.reference.get_gradient(name)
        assert (actual - exact).norm() < tolerance * exact.norm(), name

    harness.engine.step()
    norms = train(harness.model, harness.engine, rank, loss_fn=compute_language_loss)
    with harness.engine.gathered():
        rank.assert_equal_across_ranks([clone_weights(harness.model), torch.tensor(norms)])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hook", ["int8_per_channel", "powersgd"])
def test_gradients_accumulated_under_no_sync_are_compressed_once(rank, hook):
    initial_model = Net()

    def compute_gradient(use_no_sync):
        options = {"start_step": 0} if hook == "powersgd" else {}
        engine = rank.create_engine(
            model := copy.deepcopy(initial_model), 1, reducer=create_reducer_config(hook, **options)
        )
        if use_no_sync:
            with engine.no_sync():
                engine.backward(compute_net_loss(model, Batch(rank.index)) / 2)
        engine.backward(compute_net_loss(model, Batch(rank.index)) / (2 if use_no_sync else 1))
        return engine.full_grad("blocks.1.up.weight"), engine.stats()["sent_bytes"]

    (single_pass_gradient, sent_bytes), (accumulated_gradient, accumulated_sent_bytes) = (
        compute_gradient(False),
        compute_gradient(True),
    )
    assert torch.equal(accumulated_gradient, single_pass_gradient)
    assert accumulated_sent_bytes == sent_bytes
