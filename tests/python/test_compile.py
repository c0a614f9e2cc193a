"""torch.compile traces a block's computation and none of the engine's hooks.

SHARDLINE_COMPILE_ALL=1 compiles every architecture, which takes minutes.
"""

import os

import pytest
import torch

from support.architectures import ARCHITECTURES, get_blocks
from support.models import Batch, Block, Net, compute_net_loss
from support.reference import ParityHarness

pytestmark = [pytest.mark.ranks(2), pytest.mark.needs("torch>=2.8")]

ON_DISK = {"parameters": "nvme"}


class CountingBackend:
    """Wraps aot_eager, and counts the compiled graphs."""

    def __init__(self):
        torch.compiler.reset()
        self.graph_count = 0

    def __call__(self, graph, inputs):
        self.graph_count += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@pytest.mark.parametrize("name", ARCHITECTURES if os.getenv("SHARDLINE_COMPILE_ALL") else ["gpt2"])
def test_blocks_compiled_in_place(rank, name):
    architecture, backend = ARCHITECTURES[name], CountingBackend()
    harness = ParityHarness(
        rank,
        architecture.create_model(),
        3,
        "nvme",
        loss_fn=architecture.compute_loss,
        offload=ON_DISK,
    )
    for block in get_blocks(harness.model, architecture):
        block.compile(backend=backend)
    harness.train()
    assert backend.graph_count > 0 or name == "lstm"  # torch compiles no recurrent layer.


@pytest.mark.parametrize("stage", [2, 3])
def test_compiled_model_reuses_one_graph_for_all_blocks(rank, stage):
    backend = CountingBackend()
    harness = ParityHarness(rank, Net(), stage, "nvme")
    compiled = torch.compile(harness.model, backend=backend)
    harness.train(
        3, loss_fn=lambda m, batch: compute_net_loss(compiled if m is harness.model else m, batch)
    )
    assert backend.graph_count == 1


def test_wrapped_blocks_are_units_and_use_similar_memory(rank):
    def run_step(wrap):
        torch.manual_seed(0)
        model = Net(width=100)
        model.blocks = torch.nn.ModuleList(wrap(Block(100)) for _ in range(8))
        engine = rank.create_engine(
            model, 3, "nvme", offload=ON_DISK, reducer={"bucket_size": "64KiB"}
        )
        engine.backward(compute_net_loss(model, Batch(rank.index), block_order=range(8)))
        return engine.step().grad_norm, engine.stats()["device_bytes"]

    backend = CountingBackend()
    norm, memory = run_step(lambda block: torch.compile(block, backend=backend, fullgraph=True))
    plain_norm, plain_memory = run_step(lambda block: block)
    assert backend.graph_count == 1
    assert norm == pytest.approx(plain_norm, rel=1e-5)
    assert memory < 1.3 * plain_memory


def test_rejects_fullgraph_around_hooks_and_states_remedy(rank):
    model = Net()
    rank.create_engine(model, 3)
    model.blocks[0].compile(backend=CountingBackend(), fullgraph=True)
    with pytest.raises(RuntimeError, match=r"torch.compile\(block, fullgraph=True\) before"):
        model(Batch().create_tokens())
