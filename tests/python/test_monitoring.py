"""stats() and the trace report memory, traffic and stall times."""

import json
import time

import pytest
import torch.distributed as dist
from torch import nn

import shardline
from support.models import Batch, Net, compute_net_loss
from support.ranks import TIERS
from support.reference import train

BUCKETS = {"bucket_size": "64KiB"}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("tier", TIERS)
def test_state_bytes_are_attributed_to_their_tier(rank, tier):
    model = Net(width=200)
    moment_bytes = 8 * sum(parameter.numel() for parameter in model.parameters()) / rank.world_size
    engine = rank.create_engine(model, 3, tier, reducer=BUCKETS)
    train(model, engine, rank)
    engine.synchronize()
    stats = engine.stats()
    tier_key = {"none": "device_bytes", "cpu": "ram_bytes", "nvme": "disk_bytes"}[tier]
    assert stats[tier_key] >= moment_bytes
    for key in ("disk_bytes", "disk_read_bytes", "disk_written_bytes"):
        assert stats[key] >= moment_bytes if tier == "nvme" else stats[key] == 0, key
    assert (stats["sent_bytes"] > 0) == (rank.world_size > 1)
    assert (stats["steps"], stats["skipped_steps"]) == (2, 0)


def test_stalls_are_attributed_to_their_causes(rank):
    start_time = time.monotonic()
    model = Net(width=200)
    offload = {"parameters": "nvme", "overlap": False}
    engine = rank.create_engine(model, 3, "nvme", offload=offload, reducer=BUCKETS)
    train(model, engine, rank)
    stalls = {key: value for key, value in engine.stats().items() if "stall" in key}
    assert stalls["disk_stall_seconds"] > 0
    assert stalls["update_stall_seconds"] > 0
    assert sum(stalls.values()) < time.monotonic() - start_time


@pytest.mark.ranks(2)
def test_waiting_for_slow_rank_counts_as_network_stall(rank):
    model = Net()
    engine = rank.create_engine(model)
    loss = compute_net_loss(model, Batch())
    dist.barrier()
    time.sleep(0.5 * rank.index)
    engine.backward(loss)
    engine.step()
    assert rank.index == 1 or engine.stats()["network_stall_seconds"] > 0.1


def test_disk_stall_is_zero_without_nvme_offload(rank):
    model = Net()
    engine = rank.create_engine(model)
    train(model, engine, rank)
    assert engine.stats()["disk_stall_seconds"] == 0


@pytest.mark.ranks(1, 2)
def test_each_rank_writes_trace(rank):
    names = ['a "quote"', "back\\slash", "new\nline\t\x01", "{} %s </script>", "größe 层 🙂"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(4, 4))
    engine = rank.create_engine(
        model, 3, "nvme", zero={"units": "Linear"}, trace=rank.directory / "trace.json"
    )
    train(model, engine, rank, loss_fn=lambda m, batch: m(batch.create_values(4)).sum())
    engine.close()
    file = rank.directory / ("trace.json", "trace.1.json")[rank.index]
    events = json.loads(file.read_text(encoding="utf-8"))
    assert {(event["ph"], event["pid"]) for event in events} == {(p, rank.index) for p in "MX"}
    spans = [event for event in events if event["ph"] == "X"]
    assert all(span["ts"] > 0 and span["dur"] >= 0 and span["tid"] for span in spans)
    assert sum(span["name"] == "step" for span in spans) == 2
    assert {span["args"]["detail"] for span in spans if span["name"] == "acquire"} >= set(names)


def test_rejects_unwritable_trace_path(rank):
    with pytest.raises(shardline.IoError, match=r"timeline '.*nowhere"):
        rank.create_engine(Net(), trace=rank.directory / "nowhere" / "trace.json")
