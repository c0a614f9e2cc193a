"""Expert parallelism against one plain PyTorch process."""

import contextlib
import copy
import io
import re
import runpy
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from torch import nn

import shardline
from support.models import Batch, Net, clone_weights, compute_language_loss, compute_net_loss
from support.ranks import STAGES
from support.reference import ParityHarness, assert_bitwise_equal, assert_close, train
from support.transformers_models import (
    create_deepseek_v3,
    create_gpt_oss,
    create_llama,
    create_mixtral,
    create_qwen3_moe,
)

FUSED_WEIGHT_NAME = "model.layers.0.mlp.experts.down_proj"


def create_experts_config(parallel_size, **options):
    return {"parallel_size": parallel_size, **options}


def route_only_to(model, expert_indices):
    """Tokens still differ in their weights, and the router still has a gradient."""

    def reroute(_module, _args, output):
        logits, routing_weights, selected_experts = output
        return logits, routing_weights, torch.tensor(expert_indices).expand_as(selected_experts)

    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(reroute)
    return model


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("parallel_size", [1, 2, 4])
@pytest.mark.parametrize("routing", ["free", "idle"])
def test_mixtral_matches_one_process(rank, stage, parallel_size, routing):
    model = create_mixtral()
    if routing == "idle":  # Experts 2 and 3 get no tokens, and so half of the ranks get none.
        model.set_experts_implementation("eager" if stage % 2 else "grouped_mm")
        route_only_to(model, [0, 1])
    tier = ("none", "nvme", "cpu", "nvme")[(stage + parallel_size) % 4]
    harness = ParityHarness(
        rank,
        model,
        stage,
        tier,
        loss_fn=compute_language_loss,
        experts=create_experts_config(parallel_size),
    )
    assert len(model.get_parameter(FUSED_WEIGHT_NAME)) == 4 // parallel_size
    harness.train(step_count=2, micro_batch_count=1 + stage % 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_qwen3_with_clipping(rank, stage, precision):
    sections = {"experts": create_experts_config(2), "max_grad_norm": 0.1}
    if precision == "fp32":
        ParityHarness(
            rank, create_qwen3_moe(), stage, loss_fn=compute_language_loss, **sections
        ).train()
        return
    norms = []
    for parallel_size in (1, 2):  # Rows are batched differently, which rounds differently.
        torch.manual_seed(0)
        model = create_qwen3_moe()
        engine = rank.create_engine(
            model, stage, precision="bf16", experts=create_experts_config(parallel_size)
        )
        norms.append(train(model, engine, rank, loss_fn=compute_language_loss))
    assert norms[1] == pytest.approx(norms[0], rel=0.02)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(rank, stage, reentrant):
    model = create_qwen3_moe()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ParityHarness(
        rank, model.train(), stage, loss_fn=compute_language_loss, experts=create_experts_config(2)
    ).train()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [0, 1])
def test_no_sync(rank, stage):
    harness = ParityHarness(
        rank,
        create_mixtral(),
        stage,
        loss_fn=compute_language_loss,
        experts=create_experts_config(2),
    )
    for _ in range(2):
        with harness.engine.no_sync():
            harness.backward()
        harness.backward()
        harness.step()


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("stage", "tier"), [(0, "none"), (2, "cpu"), (3, "nvme")])
def test_gathered_reads_and_writes_full_expert_tensors(rank, stage, tier):
    expected = clone_weights(create_mixtral())
    torch.manual_seed(rank.index)
    model = create_mixtral()
    engine = rank.create_engine(model, stage, tier, experts=create_experts_config(2))
    with engine.gathered():
        assert_bitwise_equal(clone_weights(model), expected)
        model.get_parameter(FUSED_WEIGHT_NAME).data[3] = 7
    expected[FUSED_WEIGHT_NAME][3] = 7
    assert_bitwise_equal(
        engine.full_state(FUSED_WEIGHT_NAME)["master"], expected[FUSED_WEIGHT_NAME]
    )

    with engine.gathered(FUSED_WEIGHT_NAME, write=True):
        model.get_parameter(FUSED_WEIGHT_NAME).data[2] = rank.index + 5
    expected[FUSED_WEIGHT_NAME][2] = 5
    local_shard = expected[FUSED_WEIGHT_NAME].chunk(2)[engine.expert_rank]
    assert_bitwise_equal(model.get_parameter(FUSED_WEIGHT_NAME).detach().clone(), local_shard)

    with torch.no_grad():
        parallel_loss = compute_language_loss(model, Batch(rank.index))
    with engine.gathered(), pytest.raises(shardline.UsageError, match="Leave the context"):
        engine.step()
    engine.close(gather=True)
    assert_bitwise_equal(clone_weights(model), expected)
    assert_close(compute_language_loss(model, Batch(rank.index)), parallel_loss)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_from_pretrained_and_meta_models(rank, stage):
    saved = create_mixtral()
    saved.save_pretrained(rank.directory / "model")
    torch.distributed.barrier()
    config = rank.create_config(stage, experts=create_experts_config(2))
    model, engine = rank.from_pretrained(rank.directory / "model", config)
    with engine.gathered():
        assert_bitwise_equal(clone_weights(model), clone_weights(saved))

    with torch.device("meta"):
        model = create_mixtral()
    full_master = rank.create_engine(model, stage, experts=create_experts_config(2)).full_state(
        FUSED_WEIGHT_NAME
    )["master"]
    assert len(full_master.flatten(1).unique(dim=0)) == 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("model_factory", "stage"), [(create_gpt_oss, 3), (create_deepseek_v3, 2)])
def test_biases_shared_experts_and_dense_layers(rank, model_factory, stage):
    ParityHarness(
        rank,
        model_factory(),
        stage,
        loss_fn=compute_language_loss,
        experts=create_experts_config(2),
    ).train(step_count=1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_rejects_saving_or_copying_local_expert_shard(rank, stage):
    model = create_mixtral()
    expected = clone_weights(model)
    engine = rank.create_engine(model, stage, experts=create_experts_config(2))
    directory = rank.directory / str(rank.index)
    for operation in (
        lambda: model.save_pretrained(directory),
        lambda: torch.save(model.state_dict(), io.BytesIO()),
        lambda: torch.save(model, io.BytesIO()),
        lambda: copy.deepcopy(model),
    ):
        with pytest.raises(shardline.UsageError, match=r"only its share.*gathered\(\)"):
            operation()
    assert not list(directory.glob("*.safetensors"))

    with engine.gathered():
        model_copy, state = copy.deepcopy(model), model.state_dict()
    engine.close(gather=True)
    for state_dict in (state, model_copy.state_dict(), copy.deepcopy(model).state_dict()):
        assert_bitwise_equal(dict(state_dict), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_load_state_dict_accepts_full_expert_tensors(rank, stage):
    harness = ParityHarness(
        rank,
        create_mixtral(),
        stage,
        loss_fn=compute_language_loss,
        experts=create_experts_config(2),
    )
    state = create_mixtral().state_dict()
    harness.model.load_state_dict(state)
    for name, values in state.items():
        harness.set_reference_weight(name, values)
    harness.train(step_count=1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_adapters_with_frozen_experts_train_and_save_without_gathering(rank, stage):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(create_qwen3_moe(), lora)
    ParityHarness(
        rank, model, stage, loss_fn=compute_language_loss, experts=create_experts_config(2)
    ).train(step_count=1)
    model.save_pretrained(directory := rank.directory / str(rank.index))
    assert len(peft.load_peft_weights(str(directory), "cpu")) == 8


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_live_graph_does_not_pin_expert_shape(rank, stage):
    model = create_mixtral()
    harness = ParityHarness(
        rank, model, stage, loss_fn=compute_language_loss, experts=create_experts_config(2)
    )
    with harness.engine.gathered():
        live_losses = [compute_language_loss(model, Batch())]
    harness.train(step_count=1)
    live_losses.append(compute_language_loss(model, Batch()))
    harness.engine.close(gather=True)
    compute_language_loss(model, Batch()).backward()
    assert len(model.get_parameter(FUSED_WEIGHT_NAME).grad) == 4


@pytest.mark.ranks(2)
def test_generate_requires_all_ranks_or_gathered(rank):
    model = create_qwen3_moe().eval()
    options = {"inputs": Batch(rank.index).create_tokens(), "max_new_tokens": 2 + rank.index}
    expected = model.generate(**options)
    engine = rank.create_engine(model, experts=create_experts_config(2))
    assert_bitwise_equal(model.generate(**options, synced_gpus=True), expected)
    with torch.inference_mode(), engine.gathered():
        assert_bitwise_equal(model.generate(**options), expected)
    train(model, engine, rank, step_count=1, loss_fn=compute_language_loss)

    with pytest.raises(shardline.CommError, match="synced_gpus" if rank.index else "rank 1"):
        model.generate(**options) if rank.index else engine.full_state(FUSED_WEIGHT_NAME)


@pytest.mark.ranks(4)
def test_moe_example_trains_and_saves(rank):
    root = Path(__file__).parents[2]
    config = rank.directory / f"{rank.index}.yaml"
    text = (
        (root / "configs" / "moe-nvme.yaml").read_text().replace("[.]", f"[{rank.swap_directory}]")
    )
    config.write_text(f"{text}\ndevice: cpu\nthreads: 1\n")
    arguments = ["", f"--config={config}", "--steps=3", f"--output={rank.directory / 'model'}"]
    with mock.patch("sys.argv", arguments), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(root / "examples" / "train_moe.py"))["main"]()
    if rank.index == 0:
        first, last = map(float, re.findall(r"loss ([\d.]+)", output.getvalue()))
        assert last < first
        saved = type(create_mixtral()).from_pretrained(rank.directory / "model")
        assert len(saved.get_parameter(FUSED_WEIGHT_NAME)) == 8


@pytest.mark.ranks(2)
def test_single_rank_can_read_dense_weight(rank):
    harness = ParityHarness(
        rank,
        model := create_qwen3_moe(),
        2,
        "cpu",
        loss_fn=compute_language_loss,
        experts=create_experts_config(2),
    )
    harness.backward()
    harness.engine.step()
    if rank.index == 0:
        assert model.model.layers[1].self_attn.q_proj.weight.norm() > 0
    harness.engine.backward(compute_language_loss(model, Batch(rank.index)))
    assert not harness.engine.step().skipped


class CustomMoeLayer(nn.Module):
    """Splits rows between two experts unless `only_expert` is set. With an engine, one is local."""

    engine = None
    only_expert = None

    def __init__(self, width):
        super().__init__()
        self.before = nn.Linear(width, width)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.after = nn.Linear(width, width)

    def forward(self, x):
        rows = self.before(x).flatten(0, 1)
        counts = [len(rows) // 2] * 2 if self.only_expert is None else [len(rows), 0]
        if self.engine is None:
            parts = zip(self.experts, rows.split(counts), strict=True)
            rows = torch.cat([expert(part) for expert, part in parts if len(part)])
        else:
            rows, received_counts = self.engine.all_to_all(rows, counts)
            rows, _ = self.engine.all_to_all(
                self.experts[0](rows) if len(rows) else rows, received_counts
            )
        return x + self.after(rows.view_as(x))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", STAGES)
def test_custom_expert_layer_matches_reference(rank, stage):
    """Dense, expert and dense parameters would fit one bucket. One expert is unused in step 2."""
    reference_model = Net(CustomMoeLayer)
    model = copy.deepcopy(reference_model)
    for block in model.blocks:
        del block.experts[1 - rank.index % 2]
    sections = {"reducer": {"bucket_size": "1MiB"}}
    engine = rank.create_engine(
        model, stage, experts=create_experts_config(2, local_parameters="*.experts"), **sections
    )
    optimizer = torch.optim.AdamW(reference_model.parameters(), **rank.create_config()["optimizer"])
    for step in range(3):
        for local_block, reference_block in zip(model.blocks, reference_model.blocks, strict=True):
            local_block.engine = engine
            local_block.only_expert = reference_block.only_expert = 0 if step == 1 else None
        engine.backward(compute_net_loss(model, Batch(rank.index, step)))
        optimizer.zero_grad()
        (sum(compute_net_loss(reference_model, Batch(r, step)) for r in range(4)) / 4).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference_model.parameters(), torch.inf)
        assert_close(torch.tensor(engine.step().grad_norm), norm)
        optimizer.step()

    for name, _ in model.named_parameters():
        reference_parameter = reference_model.get_parameter(
            name.replace("experts.0", f"experts.{engine.expert_rank}")
        )
        state = engine.full_state(name)
        assert state["step"] == optimizer.state[reference_parameter]["step"]
        assert_close(state["exp_avg"], optimizer.state[reference_parameter]["exp_avg"], name)
        assert_close(state["master"], reference_parameter.detach(), name)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("model_factory", "section", "message"),
    [
        (
            create_mixtral,
            create_experts_config(2),
            "parallel_size is 2.*number of ranks, which is 3",
        ),
        (
            create_mixtral,
            create_experts_config(3),
            "experts in 'model.layers.0.mlp.experts.gate_up_proj', which is 4",
        ),
        (create_llama, create_experts_config(3), "no experts were found"),
        (
            create_mixtral,
            create_experts_config(1, local_parameters="*.moe.*"),
            r"'\*\.moe\.\*' matches no parameter",
        ),
    ],
)
def test_rejects_invalid_expert_config(rank, model_factory, section, message):
    model = model_factory()
    before = clone_weights(model)
    with pytest.raises(shardline.ConfigError, match=message):
        rank.create_engine(model, experts=section)
    assert_bitwise_equal(clone_weights(model), before)
