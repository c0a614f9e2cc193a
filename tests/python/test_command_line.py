"""The plan and probe commands."""

import json
import re
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

from support.models import compute_language_loss
from support.processes import run_command, run_python
from support.reference import train


def run_plan(rank, model_config, config, *options):
    directory = rank.directory / f"model{rank.index}"
    directory.mkdir(exist_ok=True)
    model_config.to_json_file(directory / "config.json")
    (directory / "run.yaml").write_text(json.dumps(config, default=str))
    return run_command("plan", directory / "run.yaml", "--model", directory, *options)


def create_small_config(**options):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2}
    return transformers.LlamaConfig(**sizes, num_hidden_layers=6, vocab_size=512, **options)


CASES = {
    "stage 0": (0, "none", {}),
    "stage 1": (1, "cpu", {}),
    "stage 2": (2, "nvme", {}),
    "stage 3": (3, "none", {}),
    "all on disk": (3, "nvme", {"parameters": "nvme"}),
    "partly cached": (3, "nvme", {"parameters": "nvme", "host_memory": "6MiB"}),
}


def get_planned_and_measured_bytes(rank, name):
    stage, tier, offload = CASES[name]
    sections = {"offload": offload, "precision": "bf16", "reducer": {"bucket_size": "256KiB"}}
    options = "--json", "--device", "cpu", "--ranks", rank.world_size
    planned = json.loads(
        run_plan(rank, create_small_config(), rank.create_config(stage, tier, **sections), *options)
    )
    model = transformers.LlamaForCausalLM(create_small_config())
    assert planned["parameters"] == model.num_parameters()
    engine = rank.create_engine(model, stage, tier, **sections)
    stats = []
    for _ in range(2):
        train(
            model, engine, rank, 4, loss_fn=compute_language_loss
        )  # The period of the gradient log.
        engine.synchronize()
        stats.append(engine.stats())
    measured = {key: stats[1][f"{key}_bytes"] for key in ("device", "ram", "disk")}
    for key in ("to_device", "from_device", "disk_read", "disk_written", "sent"):
        measured[key] = (stats[1][f"{key}_bytes"] - stats[0][f"{key}_bytes"]) / 4
    return {key: planned[key] for key in measured}, measured


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", CASES)
def test_plan_is_within_5_percent_of_measured_run(rank, name):
    planned, measured = get_planned_and_measured_bytes(rank, name)
    assert planned == pytest.approx(measured, rel=0.05)


def create_llama_70b_config():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    return transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=80, dtype=torch.bfloat16)


def create_deepseek_671b_config():
    return transformers.DeepseekV3Config(dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("create_model_config", "parameter_count"),
    [(create_llama_70b_config, 70.55e9), (create_deepseek_671b_config, 671e9)],
)
def test_plans_large_model_on_1024_ranks(rank, create_model_config, parameter_count):
    config = {"zero": {"stage": 3}, "offload": {"optimizer": "cpu"}}
    planned = json.loads(run_plan(rank, create_model_config(), config, "--ranks", 1024, "--json"))
    assert planned["parameters"] == pytest.approx(parameter_count, rel=0.001)
    assert 12 * parameter_count / 1024 < planned["ram"] < 20 * parameter_count / 1024
    # The gradient, and the half of the 10 bytes of state that the GPU updates.
    assert planned["from_device"] == pytest.approx(7 * parameter_count / 1024, rel=0.05)


def test_deepspeed_config_is_printed_as_equivalent_native_yaml(rank):
    config = {
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
        "bf16": {"enabled": "auto"},
        "gradient_clipping": 0.5,
        "train_batch_size": "auto",
    }
    native, report = run_plan(rank, create_small_config(), config).split("\n\n", 1)
    assert "precision: bf16" in native
    assert "max_grad_norm: 0.5" in native
    assert "precision: fp32" in run_plan(rank, create_small_config(), config, "--precision", "fp32")
    (rank.directory / "native.yaml").write_text(native)
    model = rank.directory / "model0"
    assert run_command("plan", rank.directory / "native.yaml", "--model", model) == report


def test_plan_prints_human_readable_report(rank):
    text = run_plan(
        rank, create_small_config(), rank.create_config(3, "nvme"), "--ranks", 4, "--device", "cuda"
    )
    assert re.match(r"[\d,]+ parameters, stage 3, 4 x cuda", text)
    for row in ("on the device", "in pinned RAM", "on disk", "over PCIe, up", "to disk"):
        assert re.search(rf"{row} +[\d.]+ [KM]iB", text), row
    assert "1 PB every" in text
    assert not list(rank.swap_directory.iterdir())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero": {"stag": 3}}, "Did you mean"),
        ({"zero": {"units": ["Blok"]}}, "matches no module"),
        ({"offload": {"optimizer": "cpu", "host_memory": "1KiB"}}, "needs at least"),
    ],
)
def test_plan_rejects_invalid_config(rank, config, message):
    with pytest.raises(SystemExit, match=f"shardline: .*{message}"):
        run_plan(rank, create_small_config(), config)


@pytest.mark.parametrize(
    "text",
    [
        None,
        "{",
        '{"model_type": "unheard_of"}',
        '{"model_type": "llama", "hidden_size": "wide"}',
        '{"model_type": "llama", "intermediate_size": -1}',
    ],
)
def test_plan_rejects_invalid_model_config(rank, text):
    (rank.directory / "run.yaml").write_text("zero: {stage: 3}")
    if text:
        (rank.directory / "config.json").write_text(text)
    with pytest.raises(SystemExit, match="shardline: Cannot build the model"):
        run_command("plan", rank.directory / "run.yaml", "--model", rank.directory)


@pytest.mark.launcher
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: COMMAND"),
        ("plan run.yaml", "required: --model"),
        ("plan run.yaml --model m --ranks 0", "from 1 to 65536"),
        ("plan missing.yaml --model m", "shardline: .*missing.yaml"),
        ("probe missing", "shardline: .*'missing'.*No such file"),
    ],
)
def test_rejects_invalid_arguments(arguments, message):
    result = run_python("-m", "shardline", *arguments.split())
    assert result.returncode != 0
    assert re.search(message, result.stderr)
    assert "Traceback" not in result.stderr


def test_probe_measures_bandwidth_and_removes_its_files(rank):
    text = run_command("probe", rank.swap_directory)
    assert re.search("I/O back end +(io_uring|libaio|threads), (direct|buffered)", text)
    for row in ("read", "write", "mixed"):
        assert float(re.search(rf"{row} +([\d.]+) GB/s", text)[1]) > 0
    assert not list(rank.swap_directory.iterdir())


def test_probe_warns_of_tmpfs():
    if " /dev/shm tmpfs " not in Path("/proc/mounts").read_text():
        pytest.skip("/dev/shm is not tmpfs.")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        assert "warning: This is tmpfs" in run_command("probe", directory)
