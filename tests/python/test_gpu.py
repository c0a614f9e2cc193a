"""On GPUs the engine matches plain PyTorch."""

import pytest
import torch
import torch.distributed as dist

import shardline
from support.gpu import (
    DEVICE_TYPE,
    DeviceView,
    compute_language_loss,
    compute_net_loss,
    create_device_harness,
    select_device,
    uses_nccl,
)
from support.models import Net
from support.ranks import STAGES, TIERS

pytestmark = pytest.mark.usefixtures("gpu")

PRECISIONS = {
    "fp32": {},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16", "loss_scale": {"initial": 256}},
}


def train_and_compare(rank, *args, starts_on_device=True, **sections):
    device = select_device(rank.index)
    harness = create_device_harness(
        device, rank, Net().to(device) if starts_on_device else Net(), *args, **sections
    )
    for micro_batch_count in (1, 2, 1):
        harness.train(1, micro_batch_count)
    assert {parameter.device for parameter in harness.model.parameters()} == {device}
    backend = "nccl" if uses_nccl(rank.world_size) else "gloo"
    assert harness.engine.stats()["collectives"] == backend


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_ranks_that_share_a_gpu_use_gloo(rank, stage):
    device = select_device(0)
    harness = create_device_harness(device, rank, Net().to(device), stage)
    harness.train()
    assert harness.engine.stats()["collectives"] == "gloo"


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("tier", ["none", "cpu"])
@pytest.mark.parametrize("stage", [2, 3])
def test_backward_on_side_stream_and_step_on_default_stream(rank, stage, tier):
    def compute_delayed_loss(model, batch):
        loss = compute_net_loss(model, batch)
        # Delays the stream, so that a missing wait has an effect.
        if DEVICE_TYPE == "cuda":
            torch.cuda._sleep(20_000_000)
        return loss

    harness = create_device_harness(
        select_device(rank.index), rank, Net(), stage, tier, loss_fn=compute_delayed_loss
    )
    backend = getattr(torch, DEVICE_TYPE)
    side_stream = backend.Stream()
    for plain_backward in (False, True, False):
        side_stream.wait_stream(backend.current_stream())
        with backend.stream(side_stream):
            harness.backward(plain_backward=plain_backward)
        backend.current_stream().wait_stream(side_stream)
        harness.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "tier"), [(2, "cpu"), (3, "none"), (3, "nvme")])
@pytest.mark.needs("transformers>=5")
def test_from_pretrained(rank, stage, tier):
    # Imported here, since the import may initialize CUDA.
    from support.transformers_models import create_llama

    plain_model, saved = create_llama(), rank.directory / "model"
    plain_model.save_pretrained(saved)  # Rank 0 writes.
    dist.barrier()
    device = select_device(rank.index)
    harness = create_device_harness(
        device, rank, plain_model, stage, tier, loss_fn=compute_language_loss
    )
    harness.engine.close()  # The loaded model replaces this one in the harness.
    harness.model, engine = shardline.from_pretrained(
        saved, rank.create_config(stage, tier, device=DEVICE_TYPE)
    )
    harness.engine = DeviceView(engine)
    assert engine.device == device
    harness.train()
    engine.close()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_user_nccl_collectives_run_concurrently_with_engine_collectives(rank, stage):
    if DEVICE_TYPE == "cuda" and not uses_nccl(rank.world_size):
        pytest.skip("NCCL needs a second GPU, or SHARDLINE_TEST_COLLECTIVES=nccl")
    device = select_device(rank.index)
    group = dist.new_group(backend="nccl" if DEVICE_TYPE == "cuda" else "gloo")
    harness = create_device_harness(device, rank, Net(), stage)
    reductions = []

    def start_all_reduce(*_):
        values = torch.full([1 << 16], rank.index + 1.0, device=device)
        reductions.append((values, dist.all_reduce(values, group=group, async_op=True)))

    def all_reduce_in_forward_and_backward(_block, _inputs, output):
        start_all_reduce()
        output.register_hook(start_all_reduce)

    harness.model.blocks[1].register_forward_hook(all_reduce_in_forward_and_backward)
    for _ in range(3):
        harness.backward()
        start_all_reduce()
        harness.step()
    assert len(reductions) == 9
    for values, work in reductions:
        work.wait()
        assert values.eq(3).all()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("starts_on_device", [False, True], ids=["from_the_cpu", "from_the_gpu"])
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_and_tier(rank, stage, tier, starts_on_device):
    train_and_compare(rank, stage, tier, starts_on_device=starts_on_device, max_grad_norm=0.5)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("stage", STAGES)
def test_16_bits(rank, stage, tier, precision):
    train_and_compare(rank, stage, tier, starts_on_device=False, **PRECISIONS[precision])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("tier", "weight_tier"), [("cpu", "cpu"), ("nvme", "cpu"), ("nvme", "nvme")]
)
def test_offloaded_weights(rank, tier, weight_tier, precision):
    train_and_compare(rank, 3, tier, offload={"parameters": weight_tier}, **PRECISIONS[precision])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("stage", STAGES)
def test_cuda_graphs(rank, stage, precision):
    train_and_compare(rank, stage, graphs=True, max_grad_norm=0.5, **PRECISIONS[precision])
