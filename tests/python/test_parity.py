"""The engine matches single-process PyTorch for every stage and offload tier."""

import itertools

import pytest
import torch

import shardline
from support.markers import FP16
from support.models import Net, Vectors
from support.ranks import STAGES, TIERS
from support.reference import ParityHarness, assert_bitwise_equal, snapshot_state, train

SIXTEEN_BITS = {
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16", "loss_scale": {"initial": 256}},
}


def poison_heap_with_nan():
    blocks = [torch.full([1 << power], torch.nan) for power in range(15) for _ in range(8)]
    del blocks


def get_disk_traffic(engine):
    engine.synchronize()
    return engine.stats()["disk_read_bytes"], engine.stats()["disk_written_bytes"]


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("stage", STAGES)
def test_fp32_parity_with_varying_accumulation_steps(rank, stage, tier):
    harness = ParityHarness(rank, Net(), stage, tier)
    for micro_batch_count in (1, 3, 2):
        harness.train(1, micro_batch_count)
    assert [byte_count > 0 for byte_count in get_disk_traffic(harness.engine)] == [
        tier == "nvme"
    ] * 2


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("precision", ["bf16", FP16])
@pytest.mark.parametrize("stage", STAGES)
def test_16_bit_gradients_accumulate_in_fp32_and_round_once(rank, stage, precision):
    harness = ParityHarness(rank, Net(), stage, **SIXTEEN_BITS[precision])
    for micro_batch_count in (1, 3, 2):
        harness.train(1, micro_batch_count)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_adam_with_coupled_decay_and_clipping(rank, stage):
    optimizer = {"type": "adam", "betas": (0.8, 0.95)}
    ParityHarness(rank, Net(), stage, optimizer=optimizer, max_grad_norm=0.1).train()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16", FP16])
@pytest.mark.parametrize("stage", STAGES)
def test_results_are_bitwise_equal_across_placements(rank, stage, precision):
    def run_training(tier, threads=1, **offload):
        torch.manual_seed(0)
        model = Net(width=96)
        settings = {"reducer": {"bucket_size": "48KiB"}, **SIXTEEN_BITS.get(precision, {})}
        engine = rank.create_engine(
            model, stage, tier, threads=threads, offload=offload, **settings
        )
        norms = train(model, engine, rank, micro_batch_count=2)
        if tier == "nvme":
            assert (min(get_disk_traffic(engine)) > 0) == (offload.get("host_memory") != "1GiB")
        return {"norms": norms, **snapshot_state(model, engine)}

    expected = run_training("none")
    assert_bitwise_equal(run_training("cpu", threads=3), expected)
    assert_bitwise_equal(run_training("cpu", pin_memory=False), expected)
    assert_bitwise_equal(
        run_training("nvme", threads=2, paths=[rank.swap_directory, rank.directory]), expected
    )
    for budget in ("432KiB", "816KiB", "1GiB"):
        assert_bitwise_equal(run_training("nvme", host_memory=budget), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("io", ["io_uring", "libaio", "threads"])
def test_each_available_io_backend_is_bitwise_equal(rank, io):
    def run_training(tier):
        torch.manual_seed(0)
        model = Net()
        engine = rank.create_engine(model, 3, tier, precision="bf16", offload={"io": io})
        train(model, engine, rank)
        return engine, snapshot_state(model, engine)

    try:
        engine, state = run_training("nvme")
    except shardline.Error as error:
        if io != "threads" and io in str(error):
            pytest.skip(f"This system does not support the I/O backend: {error}")
        raise
    assert engine.stats()["io"] == io
    assert min(get_disk_traffic(engine)) > 0
    assert_bitwise_equal(state, run_training("none")[1])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(("numel", "padding"), [(1 << 20, 0), (1_000_003, 5 * 4096)])
@pytest.mark.parametrize(("gradient_log", "expected"), [(False, (10, 10)), (True, (13, 5.5))])
def test_disk_traffic_per_bf16_step(rank, stage, numel, padding, gradient_log, expected):
    model = Vectors(numel)
    sections = {"reducer": {"bucket_size": "32MiB"}, "offload": {"gradient_log": gradient_log}}
    engine = rank.create_engine(model, stage, "nvme", precision="bf16", **sections)
    totals = []
    for _ in range(2):
        for _ in range(4):  # The log's period.
            engine.backward(model(1.0))
            engine.step()
        totals.append(get_disk_traffic(engine))
    for before, after, bytes_per_parameter in zip(*totals, expected, strict=True):
        assert abs((after - before) / 4 - bytes_per_parameter * numel / rank.world_size) <= padding


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("stage", [2, 3])
def test_16_mib_embedding_trains_within_1_mib_budget(rank, stage):
    model = Net(width=16, vocabulary_size=1 << 18)
    settings = {"offload": {"host_memory": "1MiB"}, "reducer": {"bucket_size": "32MiB"}}
    harness = ParityHarness(rank, model, stage, "nvme", **settings)
    harness.train(1, micro_batch_count=2)
    assert min(get_disk_traffic(harness.engine)) > (32 << 20) / rank.world_size


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", STAGES)
def test_tiny_and_empty_tensors_in_every_order(rank, stage):
    for sizes in [*itertools.permutations((5, 0, 11, 1)), (1,), (0, 2)]:

        def compute_loss(model, batch, sizes=sizes):
            return model(batch.create_values(sum(sizes)))

        poison_heap_with_nan()
        harness = ParityHarness(rank, Vectors(*sizes), stage, "nvme", loss_fn=compute_loss)
        harness.train(1)
        harness.engine.close()
