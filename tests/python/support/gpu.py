"""The engine and its reference on a GPU.

Two ranks use NCCL if there are two GPUs, and otherwise share one GPU and use Gloo.
SHARDLINE_TEST_COLLECTIVES=nccl makes ranks that share a GPU use NCCL, over loopback.
SHARDLINE_TEST_DEVICE=cpu runs the same tests on the CPU, to check the tests themselves.
"""

import copy
import os

import pytest
import torch

from support.ranks import RankPool
from support.reference import ParityHarness, Reference

DEVICE_TYPE = os.environ.get("SHARDLINE_TEST_DEVICE", "cuda")
FORCES_NCCL = os.environ.get("SHARDLINE_TEST_COLLECTIVES") == "nccl"


def _skip_without_gpu():
    if DEVICE_TYPE == "cuda" and not torch.cuda.is_available():
        pytest.skip(f"torch {torch.__version__} sees no GPU")


def require_gpu():
    """Checks in a child process, since CUDA is unusable after a fork once it is initialized."""
    pool = RankPool()
    pool.run(_skip_without_gpu, {})
    pool.stop()


def select_device(index):
    if DEVICE_TYPE == "cpu":
        return torch.device("cpu")
    if FORCES_NCCL:  # NCCL accepts two ranks on one GPU if they appear to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"host-{index}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    torch.cuda.set_device(index % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def uses_nccl(world_size):
    return (
        DEVICE_TYPE == "cuda"
        and world_size > 1
        and (FORCES_NCCL or world_size <= torch.cuda.device_count())
    )


def compute_net_loss(model, batch, **options):
    tokens = batch.create_tokens().to(DEVICE_TYPE)
    logits = model(tokens, **options).float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1).flatten())


def compute_language_loss(model, batch):
    tokens = batch.create_tokens().to(DEVICE_TYPE)
    return model(input_ids=tokens, labels=tokens).loss


class DeviceReference(Reference):
    def step(self, gradients=None):
        return super().step(gradients).cpu()


class DeviceView:
    """Wraps an engine so that full_grad() and full_state() return tensors on its device."""

    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def full_grad(self, name):
        return self._engine.full_grad(name).to(self.device)

    def full_state(self, name):
        state = self._engine.full_state(name)
        return {k: v.to(self.device) if torch.is_tensor(v) else v for k, v in state.items()}


def create_device_harness(device, rank, model, *args, loss_fn=compute_net_loss, **sections):
    """Places the reference on `device`, regardless of the initial device of `model`."""
    config = rank.create_config(*args, **sections)
    reference = DeviceReference(copy.deepcopy(model).to(device), rank.world_size, config, None)
    harness = ParityHarness(rank, model, *args, loss_fn=loss_fn, device=DEVICE_TYPE, **sections)
    assert harness.engine.device == device
    harness.reference, harness.engine = reference, DeviceView(harness.engine)
    return harness
