"""`offload.device_memory`. On the CPU only buffers on NVMe are cached."""

import json

import pytest
import transformers

import shardline
from support.models import Net
from support.processes import run_command
from support.reference import ParityHarness


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("stage", [2, 3])
def test_resizing_between_steps_matches_reference(rank, stage):
    offload = {"device_memory": "4KiB", "parameters": "nvme" if stage == 3 else "none"}
    harness = ParityHarness(rank, Net(width=40), stage, "nvme", precision="bf16", offload=offload)
    harness.train()
    for budget, max_size in [(0, 0), ("20 KiB", 20 << 10), (1000 * rank.index, 1000)]:
        harness.engine.set_device_memory(budget)
        harness.train(micro_batch_count=2)
        assert harness.engine.stats()["device_cache_bytes"] <= max_size

    harness.engine.set_device_memory("50%")
    written_bytes = harness.engine.stats()["disk_written_bytes"]
    harness.train()
    assert harness.engine.stats()["device_cache_bytes"] > 20 << 10
    assert harness.engine.stats()["disk_written_bytes"] == written_bytes


@pytest.mark.parametrize(
    ("budget", "message"),
    [("much", "must be a size"), (0.5, "percentage"), (-1, "negative"), ("120%", "100%")],
)
def test_invalid_budget_is_rejected_and_training_continues(rank, budget, message):
    harness = ParityHarness(rank, Net(), 2, "nvme", offload={"device_memory": 0})
    with pytest.raises(shardline.ConfigError, match=f"offload.device_memory.*{message}"):
        harness.engine.set_device_memory(budget)
    harness.train()


def test_plan_resolves_a_percentage_with_the_given_gpu_memory(tmp_path):
    transformers.GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained(tmp_path)
    config = tmp_path / "config.yaml"

    def run_plan(offload, *options):
        config.write_text(
            json.dumps({"precision": "bf16", "offload": {"optimizer": "cpu", **offload}})
        )
        return json.loads(run_command("plan", config, "--model", tmp_path, "--json", *options))

    footprint = run_plan({"device_memory": "25%"}, "--gpu-memory", "4GiB")
    assert footprint == run_plan({"device_memory": "1GiB"})
    assert footprint["to_device"] < run_plan({})["to_device"] / 2
    with pytest.raises(SystemExit, match=r"percentage\. Pass --gpu-memory"):
        run_plan({"device_memory": "25%"})
    with pytest.raises(SystemExit, match=r"--gpu-memory is .*must be a size"):
        run_plan({"device_memory": "25%"}, "--gpu-memory", "large")
