"""A model's own save function sees the live values, and an incomplete export is rejected."""

import copy
import errno
import os
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import shardline
from support.exports import export_with_engine_and_cli, read_files
from support.models import Net, Vectors, clone_weights
from support.reference import assert_bitwise_equal, train

pytestmark = pytest.mark.ranks(2)
BOTH_STAGES = pytest.mark.parametrize("stage", [0, 3])


def attach_save_function(model, save):
    model.save_pretrained = lambda directory: save(model, Path(directory))
    return model


def compute_variants(model):
    weight = model.head.weight
    modified = weight.detach().clone()
    unmodified = modified.clone()
    modified[1:].mul_(2)
    with torch.inference_mode():
        inferred = model(torch.arange(3)) + weight.to(torch.float64).reshape(-1)[:1].float()
    return {
        "rows": weight[3:7].clone(),
        "row_of_columns": weight[:, 2:9].contiguous()[5].clone(),
        "across_rows": weight[:, 2:9].reshape(-1)[4:12].clone(),
        "transposed": weight.t().contiguous(),
        "twice_transposed": weight.t().contiguous().t().contiguous(),
        "concatenated": torch.cat([weight, model.embed.weight]),
        "modified": modified,
        "unmodified": unmodified,
        "bits": weight.detach().view(torch.int32).clone(),
        "numpy": torch.from_numpy(weight.detach().numpy().copy()),
        "list": torch.tensor(model.head.bias.tolist()),
        "item": torch.tensor(model.head.bias[2].item()),
        "deepcopy": copy.deepcopy(model).head.weight.detach(),
        "bytes": safetensors.torch.load(safetensors.torch.save({"a": weight.data}))["a"],
        "forward": inferred.clone(),
    }


@BOTH_STAGES
def test_every_kind_of_access_sees_the_live_values(rank, stage):
    def save(model, directory):
        save_file(model.state_dict(), directory / "temporary")
        (directory / "temporary").rename(directory / "model.safetensors")
        save_file(compute_variants(model), directory / "variants.safetensors")
        torch.save(model.state_dict(), directory / "model.bin")
        save_file({"a": model.head.bias.data}, directory / "meta.safetensors", {"bits": "4"})

    engine = rank.create_engine(model := attach_save_function(Net(), save), stage)
    train(model, engine, rank)
    engine.export(directory := rank.directory / "out")
    engine.close(gather=True)
    with torch.no_grad():
        assert_bitwise_equal(load_file(directory / "variants.safetensors"), compute_variants(model))
    assert_bitwise_equal(load_file(directory / "model.safetensors"), clone_weights(model))
    assert_bitwise_equal(dict(torch.load(directory / "model.bin")), clone_weights(model))
    with safetensors.safe_open(directory / "meta.safetensors", "pt") as file:
        assert file.metadata() == {"bits": "4"}
        assert_bitwise_equal(file.get_tensor("a"), model.head.bias.data)


def test_computed_tensors_do_not_accumulate_in_ram(rank):
    def get_anonymous_bytes():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) << 10

    def save(model, directory):
        initial_bytes = get_anonymous_bytes()
        vector = model.vectors[0]
        save_file({str(i): vector + i for i in range(32)}, directory / "model.safetensors")
        assert get_anonymous_bytes() - initial_bytes < 32 << 20  # The results have 64 MiB.

    model = attach_save_function(Vectors(1 << 19), save)
    rank.create_engine(model, 3).export(rank.directory / "out")
    exported = load_file(rank.directory / "out/model.safetensors")
    assert_bitwise_equal(exported["31"], model.vectors[0].detach() + 31)


def save_partial_weight(model, directory):
    tensors = {**model.state_dict(), "head.weight": model.head.weight[1:]}
    save_file(tensors, directory / "model.safetensors")


def save_without_buffers(model, directory):
    save_file(dict(model.named_parameters()), directory / "model.safetensors")


def save_after_write(model, _directory):
    model.head.weight.data.zero_()


def save_to_full_disk(_model, directory):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(directory))


def save_with_error(model, _directory):
    model.eval().head.weight.sum()
    raise ValueError(f"random numbers {torch.rand(())} and {random.random()}")


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (save_partial_weight, r"468 of the 481 elements of 'head\.weight' \[37, 13\]"),
        (save_without_buffers, "0 of the 3 elements of 'counts'"),
        (save_after_write, r"modifies 'head\.weight'"),
        (save_to_full_disk, "No space left"),
        (save_with_error, "random numbers"),
    ],
)
def test_failed_export_changes_nothing_and_save_only_warns(rank, save, message):
    model = Net()
    model.register_buffer("counts", torch.arange(3))
    engine = rank.create_engine(model, 3)
    engine.export(directory := rank.directory / "out")
    files, parameters = read_files(directory), list(model.parameters())
    rng_states = torch.get_rng_state().tolist(), random.getstate()
    dist.barrier()

    attach_save_function(model, save)
    with pytest.raises((shardline.Error, ValueError), match=message):
        engine.export(directory)
    with pytest.warns(UserWarning, match=f"only the parameters.*{message}"):
        engine.save(rank.directory / "saved")
    assert read_files(directory) == files
    assert (torch.get_rng_state().tolist(), random.getstate()) == rng_states
    assert model.training
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    train(model, engine, rank)


@BOTH_STAGES
def test_plain_module_keeps_tied_keys_and_strips_compile_prefixes(rank, stage):
    def create_model():
        model = Net()
        model.head.weight = model.embed.weight
        model.blocks[1].register_buffer("counts", torch.randint(100, (3,)))
        return model

    model = create_model()
    model.blocks[1] = compiled = torch.compile(model.blocks[1], backend="eager")
    engine = rank.create_engine(model, stage)
    directory = export_with_engine_and_cli(rank, engine)
    assert model.blocks[1] is compiled
    reloaded = create_model()
    reloaded.load_state_dict(load_file(directory / "model.safetensors"))
    engine.close(gather=True)
    assert_bitwise_equal(list(reloaded.state_dict().values()), list(model.state_dict().values()))


def test_local_experts_are_concatenated_only_if_they_are_stacked(rank):
    experts = {"parallel_size": 2, "local_parameters": ["experts"]}
    for create_expert in (lambda: nn.Linear(8, 4), lambda: nn.ParameterDict({"a": torch.ones(2)})):
        model = nn.ModuleDict({"experts": nn.ModuleList(create_expert() for _ in range(2))})
        with pytest.raises(shardline.UsageError, match=r"'experts\.0\..* belongs to one expert"):
            rank.create_engine(model, experts=experts).export(rank.directory / "out")

    def save(model, directory):
        stacked = model.experts["a"]
        save_file({"a": stacked, "doubled": 2 * stacked}, directory / "model.safetensors")

    stacked = nn.ParameterDict({"a": torch.full((2, 3, 1), float(rank.index))})
    model = attach_save_function(nn.ModuleDict({"experts": stacked}), save)
    directory = export_with_engine_and_cli(rank, rank.create_engine(model, 3, experts=experts))
    expected = torch.tensor([0.0, 0, 1, 1]).view(4, 1, 1).expand(4, 3, 1)
    assert_bitwise_equal(
        load_file(directory / "model.safetensors"), {"a": expected, "doubled": 2 * expected}
    )


def test_rejects_replaced_weight_and_single_rank_write(rank):
    model = Net()
    model.embed.requires_grad_(False)
    engine = rank.create_engine(model)
    original, model.embed = model.embed, nn.Embedding.from_pretrained(torch.ones(37, 13))
    with pytest.raises(shardline.UsageError, match=r"'embed\.weight' was replaced"):
        engine.export(rank.directory / "out")
    model.embed = original
    if rank.index == 0:
        model.head.weight.data.fill_(7)
    with pytest.raises(shardline.UsageError, match=r"'head\.weight' was written on some ranks"):
        engine.export(rank.directory / "out")
    dist.barrier()
    assert not os.listdir(rank.directory / "out")


def test_exports_to_the_working_directory(rank):
    engine = rank.create_engine(model := Net(), 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(rank.directory)
        for _ in range(2):
            train(model, engine, rank)
            engine.export(".")
            assert_bitwise_equal(load_file("model.safetensors"), clone_weights(model))
