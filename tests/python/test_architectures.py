"""Different architectures match plain PyTorch at stage 3 with full NVMe offload."""

import copy

import pytest
import torch

from support.architectures import ARCHITECTURES, get_blocks
from support.models import Batch
from support.reference import ParityHarness, assert_bitwise_equal, assert_close, train

pytestmark = [pytest.mark.ranks(2), pytest.mark.needs("torch>=2.6")]
parametrize_architectures = pytest.mark.parametrize("name", ARCHITECTURES)


def isolate_local_buffers(rank, loss_fn):
    """The reference runs all ranks' batches, but only this rank's batch may update its buffers."""

    def compute_loss(model, batch):
        if batch.rank == rank.index:
            return loss_fn(model, batch)
        local_buffers = [
            (m, k, b) for m in model.modules() for k, b in m.named_buffers(recurse=False)
        ]
        for module, key, buffer in local_buffers:
            setattr(module, key, buffer.clone())
        value = loss_fn(model, batch)
        for module, key, buffer in local_buffers:
            setattr(module, key, buffer)
        return value

    return compute_loss


def create_offloaded_harness(rank, name, loss_fn=None, bucket_size="1KiB"):
    architecture = ARCHITECTURES[name]
    return ParityHarness(
        rank,
        architecture.create_model(),
        3,
        "nvme",
        loss_fn=isolate_local_buffers(rank, loss_fn or architecture.compute_loss),
        offload={"parameters": "nvme"},
        reducer={"bucket_size": bucket_size},
    )


def train_and_evaluate(rank, harness, name):
    def evaluate(model):
        with torch.no_grad():
            loss = ARCHITECTURES[name].compute_loss(model.eval(), Batch(rank.index, 99))
        model.train()
        return loss

    harness.train(1)
    assert_close(evaluate(harness.model), evaluate(harness.reference.model), "loss in evaluation")
    harness.train(1, plain_backward=True)
    assert_bitwise_equal(
        dict(harness.model.named_buffers()), dict(harness.reference.model.named_buffers())
    )


@parametrize_architectures
def test_parity_with_one_unit_per_block(rank, name):
    harness = create_offloaded_harness(rank, name)
    blocks = get_blocks(harness.model, ARCHITECTURES[name])
    assert len(blocks) >= 2
    assert set(blocks) <= {unit.module for unit in harness.engine._layout.units if unit.weights}
    train_and_evaluate(rank, harness, name)
    assert harness.engine.stats()["disk_read_bytes"] > 0


@parametrize_architectures
def test_parity_with_small_blocks_in_root_unit(rank, name):
    harness = create_offloaded_harness(rank, name, bucket_size=None)
    assert len(harness.engine._layout.units) == 1
    train_and_evaluate(rank, harness, name)


@parametrize_architectures
def test_parity_with_default_stage_and_tier(rank, name):
    loss = isolate_local_buffers(rank, ARCHITECTURES[name].compute_loss)
    harness = ParityHarness(rank, ARCHITECTURES[name].create_model(), loss_fn=loss, reducer=None)
    train_and_evaluate(rank, harness, name)


@parametrize_architectures
def test_autocast(rank, name):
    def compute_loss(model, batch):
        # oneDNN has no bf16 LSTM on a CPU without AVX-512, and torch does not fall back.
        kernels = torch.backends.mkldnn.flags(enabled=name != "lstm", allow_tf32=None)
        with kernels, torch.autocast("cpu", torch.bfloat16):
            return ARCHITECTURES[name].compute_loss(model, batch)

    create_offloaded_harness(rank, name, compute_loss).train()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("stage", "bucket_size"), [(2, "1KiB"), (3, "1KiB"), (3, None)])
def test_encoder_fast_path_uses_updated_weights_after_step(rank, stage, bucket_size, mode):
    model = ARCHITECTURES["encoder"].create_model()
    plain_model = copy.deepcopy(model).eval()
    engine = rank.create_engine(model, stage, "nvme", reducer={"bucket_size": bucket_size})
    tokens = Batch(rank.index, 99).create_tokens()
    for _ in range(2):
        train(model.train(), engine, rank, step_count=1)
        with mode():
            output = model.eval()(tokens)
        assert engine.stats()["gathered_units"] == 0
        plain_model.load_state_dict(model.state_dict())
        with mode():
            assert_close(output, plain_model(tokens))
        # Only the fast path skips the padded positions.
        assert_bitwise_equal(output[1, 4], output[1, 5])


def test_units_inside_encoder_layers_change_only_padded_positions(rank):
    model = ARCHITECTURES["encoder"].create_model().eval()
    tokens = Batch(rank.index).create_tokens()
    with torch.no_grad():
        expected = model(tokens)
        rank.create_engine(model, 3, zero={"units": ["Linear"]})
        assert_close(model(tokens)[:, :4], expected[:, :4])
