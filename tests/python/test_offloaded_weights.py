"""Weights offloaded to RAM or NVMe train like device-resident weights, under any budget."""

import copy
import functools
import math
import os
import re
import resource
import signal
from pathlib import Path

import pytest
import torch

import shardline
from support.models import Batch, Block, Net, clone_weights, compute_language_loss, compute_net_loss
from support.ranks import TIERS
from support.reference import ParityHarness, assert_bitwise_equal, snapshot_state, train

WEIGHT_TIERS = ("cpu", "nvme")
SIZE_PATTERN = r"([\d.]+) ?(B|bytes|[KMGT]iB)"


def create_offloaded_harness(rank, model, weight_tier, tier="nvme", **options):
    sections = {"offload": {"parameters": weight_tier}, "reducer": {"bucket_size": "2KiB"}}
    return ParityHarness(rank, model, 3, tier, **sections, **options)


def run_training(rank, tier, width=13, **offload):
    torch.manual_seed(0)
    model = Net(width=width)
    sections = {"precision": "bf16", "max_grad_norm": 0.5, "reducer": {"bucket_size": "256KiB"}}
    engine = rank.create_engine(model, 3, tier, offload=offload, **sections)
    norms = train(model, engine, rank, micro_batch_count=2)
    result = {"norms": norms, **snapshot_state(model, engine)}, engine.stats()
    engine.close()
    return result


def get_reported_minimum_budget(rank, tier, width, **offload):
    with pytest.raises(shardline.ConfigError, match="host_memory") as error_info:
        run_training(rank, tier, width, host_memory=1, **offload)
    amount, unit = re.search(f"needs at least {SIZE_PATTERN}", str(error_info.value)).groups()
    return math.ceil(float(amount) * 1024 ** "BKMGT".index(unit[0].upper()))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("weight_tier", WEIGHT_TIERS)
def test_matches_reference_and_is_bitwise_equal_without_offload(rank, weight_tier, tier):
    create_offloaded_harness(rank, Net(), weight_tier, tier).train()
    assert_bitwise_equal(
        run_training(rank, tier, parameters=weight_tier)[0], run_training(rank, "none")[0]
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("weight_tier", "tier"), [("nvme", "nvme"), ("cpu", "nvme"), ("nvme", "none")]
)
def test_trains_within_any_budget_from_reported_minimum(rank, weight_tier, tier):
    expected, _ = run_training(rank, "none", 200)
    min_budget = get_reported_minimum_budget(rank, tier, 200, parameters=weight_tier)
    for budget in (min_budget, min_budget * 3 // 2, min_budget * 3, 1 << 28):
        actual, stats = run_training(rank, tier, 200, parameters=weight_tier, host_memory=budget)
        assert_bitwise_equal(actual, expected)
        assert 0 < stats["ram_bytes"] <= budget
    assert stats["disk_written_bytes"] == 0


@pytest.mark.ranks(2)
def test_each_offload_path_gets_swap_file(rank):
    paths = [rank.directory / name for name in "abc"]
    for path in paths:
        path.mkdir(exist_ok=True)
    offload = {"parameters": "nvme", "paths": paths}
    assert_bitwise_equal(
        run_training(rank, "nvme", 200, **offload)[0], run_training(rank, "none", 200)[0]
    )
    rank.create_engine(Net(width=200), 3, "nvme", offload=offload)
    assert {link.resolve().parent for link in Path("/proc/self/fd").iterdir()} >= set(paths)


@pytest.mark.ranks(1, 2)
def test_frozen_model_is_written_once_and_has_no_optimizer_state(rank):
    model = Net(width=200).requires_grad_(False)
    expected = model(Batch().create_tokens())
    size = sum(parameter.nbytes for parameter in model.parameters()) / rank.world_size
    buckets = {"bucket_size": "1MiB"}
    engine = rank.create_engine(model, 3, "nvme", offload={"parameters": "nvme"}, reducer=buckets)
    engine.synchronize()
    before = engine.stats()
    for _ in range(2):
        assert_bitwise_equal(model(Batch().create_tokens()), expected)
    clone_weights(model)
    engine.synchronize()
    after = engine.stats()
    assert after["disk_written_bytes"] == before["disk_written_bytes"]
    assert after["disk_read_bytes"] > before["disk_read_bytes"]
    assert size <= after["disk_bytes"] < 1.1 * size


@pytest.mark.ranks(1, 2)
@pytest.mark.needs("peft")
def test_lora_writes_only_adapters_to_disk(rank):
    import peft

    def measure_written_bytes(width):
        lora = peft.LoraConfig(r=2, target_modules=["head"], init_lora_weights=False)
        model = peft.get_peft_model(Net(width=width), lora)
        frozen_bytes = (
            sum(p.nbytes for p in model.parameters() if not p.requires_grad) / rank.world_size
        )
        sections = {"offload": {"parameters": "nvme"}, "reducer": {"bucket_size": "1MiB"}}
        harness = ParityHarness(rank, model, 3, "nvme", **sections)
        harness.engine.synchronize()
        before = harness.engine.stats()["disk_written_bytes"]
        harness.train()
        harness.engine.synchronize()
        after = harness.engine.stats()
        assert after["disk_bytes"] < 1.1 * frozen_bytes + (128 << 10)
        return after["disk_written_bytes"] - before

    assert (
        0 < measure_written_bytes(300) == measure_written_bytes(13)
    )  # At both widths the adapters fit in one disk block.


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("weight_tier", WEIGHT_TIERS)
@pytest.mark.needs("transformers>=5")
def test_evaluation_and_generate_between_steps(rank, weight_tier):
    from support.transformers_models import create_llama

    harness = create_offloaded_harness(
        rank, create_llama(), weight_tier, loss_fn=compute_language_loss
    )
    tokens, plain_model = Batch(rank.index).create_tokens(), harness.reference.model
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    for mode in (torch.no_grad, torch.inference_mode):
        harness.train(1)
        with mode():
            assert_bitwise_equal(harness.model(tokens).logits, plain_model(tokens).logits)
            assert_bitwise_equal(
                harness.model.generate(tokens, **options), plain_model.generate(tokens, **options)
            )
    harness.train(1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("weight_tier", WEIGHT_TIERS)
def test_prefetched_weights_of_skipped_block_are_invalidated_by_step(rank, weight_tier):
    harness = create_offloaded_harness(rank, Net(), weight_tier)
    tokens = Batch(rank.index, 99).create_tokens()
    block_orders = (0, 1, 2), (0, 2)
    for step in range(4):
        harness.train(
            1, loss_fn=functools.partial(compute_net_loss, block_order=block_orders[step % 2])
        )
        with torch.no_grad():
            for block_order in block_orders:
                assert_bitwise_equal(
                    harness.model(tokens, block_order), harness.reference.model(tokens, block_order)
                )


WRITES = {
    "data": lambda model, values: model.blocks[1].up.weight.data.copy_(values),
    "assignment": lambda model, values: setattr(model.blocks[1].up.weight, "data", values.clone()),
    "load": lambda model, values: model.load_state_dict({"blocks.1.up.weight": values}, False),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("weight_tier", WEIGHT_TIERS)
def test_external_write_is_preserved(rank, weight_tier, write):
    harness = create_offloaded_harness(rank, Net(), weight_tier)
    harness.train(1)
    values = Batch().create_values(29, 13)
    WRITES[write](harness.model, values)
    harness.set_reference_weight("blocks.1.up.weight", values)
    harness.train()


class WeightMutatingBlock(Block):
    def forward(self, x):
        self.up.weight.data.mul_(0.5)
        self.down.bias.data = self.down.bias.data + 1
        return super().forward(x)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("weight_tier", WEIGHT_TIERS)
def test_write_inside_forward_is_preserved(rank, weight_tier, trainable):
    model = Net(WeightMutatingBlock)
    model.blocks.requires_grad_(trainable)
    plain_model = copy.deepcopy(model)
    engine = rank.create_engine(
        model, 3, "nvme", offload={"parameters": weight_tier}, optimizer={"lr": 0}
    )
    for _ in range(2):
        loss = compute_net_loss(model, Batch())
        assert_bitwise_equal(loss, compute_net_loss(plain_model, Batch()))
        engine.backward(loss)
        engine.step()
    assert_bitwise_equal(clone_weights(model), clone_weights(plain_model))


def assert_rejected(rank, error, message, **offload):
    model = Net(width=100)
    before = clone_weights(model)
    with pytest.raises(error, match=message):
        rank.create_engine(model, 3, "nvme", offload={"parameters": "nvme", **offload})
    assert_bitwise_equal(clone_weights(model), before)
    ParityHarness(rank, model, 3, reducer={"bucket_size": "1MiB"}).train(1)


@pytest.mark.ranks(1, 2)
def test_rejects_insufficient_budget(rank):
    assert_rejected(
        rank, shardline.ConfigError, f"needs at least {SIZE_PATTERN}", host_memory="1KiB"
    )


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["missing", "file"])
def test_rejects_path_that_is_not_directory(rank, name):
    (rank.directory / "file").touch()
    paths = [rank.swap_directory, rank.directory / name]
    assert_rejected(rank, shardline.IoError, f"{SIZE_PATTERN} in '.*{name}'", paths=paths)


def test_rejects_unwritable_directory(rank):
    rank.swap_directory.chmod(0o555)
    user_id = os.geteuid()
    os.seteuid(user_id or 65534)  # Root may write anywhere.
    try:
        assert_rejected(rank, shardline.IoError, f"{SIZE_PATTERN} in '.*swap'.*Permission denied")
    finally:
        os.seteuid(user_id)


def test_rejects_insufficient_disk_space(rank):
    """RLIMIT_FSIZE simulates a full drive."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 18, limits[1]))
    try:
        assert_rejected(rank, shardline.IoError, f"{SIZE_PATTERN} in '.*swap'.*free space")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
