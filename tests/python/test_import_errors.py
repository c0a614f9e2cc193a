"""The import's parser, and its errors for unsupported or corrupt sources."""

import argparse
import collections
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import shardline
from shardline import _native
from shardline._importer import stored_tensor
from shardline._importer.stored_tensor import StoredTensor, read_nested_tensors
from shardline._importer.torch_file import open_torch_file
from shardline._utils.tensors import to_dlpack_capsule
from support import foreign
from support.checkpoint_import import FOREIGN_DATA, assert_import_fails, read_saved_tensors
from support.processes import run_command

MODEL_FILE = "mp_rank_00_model_states.pt"
OPTIMIZER_FILE = "zero_pp_rank_1_mp_rank_00_optim_states.pt"


def copy_tag(tmp_path, case="zero2-fp32"):
    return shutil.copytree(FOREIGN_DATA / case / "global_step4", tmp_path / "source")


def update_file(path, **overrides):
    torch.save({**read_nested_tensors(open_torch_file(path)), **overrides}, path)


def test_parser_returns_the_saved_values(tmp_path):
    matrix = torch.arange(24.0).view(4, 6)
    tensors = {
        "slice": matrix[1:3],
        "transposed": matrix.t(),
        "strided": matrix[1:, ::2],
        "expanded": torch.ones(1).expand(3),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(7),
        "parameter": torch.nn.Parameter(matrix.bfloat16()),
        "with_attribute": torch.ones(2, dtype=torch.bool),
    }
    tensors["with_attribute"].ds_id = 4
    values = [{1, 2}, b"\xff", b"", collections.Counter([3]), torch.Size([2]), torch.half]
    torch.save((tensors, [*values, np.float64(0.5)]), tmp_path / "file.pt")

    stored, parsed_values = open_torch_file(tmp_path / "file.pt")
    assert parsed_values == [*values, 0.5]
    torch.testing.assert_close(read_nested_tensors(stored), tensors, rtol=0, atol=0)
    for key in tensors.keys() - {"empty"}:
        assert torch.equal(torch.cat(list(stored[key].iter_chunks())), tensors[key].flatten())


def test_chunk_size_does_not_change_the_result(tmp_path):
    run_command("import", FOREIGN_DATA / "zero3-bf16", tmp_path / "large")
    with mock.patch.object(stored_tensor, "_CHUNK_NUMEL", 3):
        run_command("import", FOREIGN_DATA / "zero3-bf16", tmp_path / "small")
    large, small = (read_saved_tensors(tmp_path / name) for name in ("large", "small"))
    assert large
    torch.testing.assert_close(small, large, rtol=0, atol=0)


def test_rejects_unknown_pickle_globals_without_calling_them(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    source = copy_tag(tmp_path)
    state = read_nested_tensors(open_torch_file(source / MODEL_FILE))
    for value, name in (
        (CreatesDirectory(), "mkdir"),
        (argparse.ArgumentTypeError(), "ArgumentTypeError"),
    ):
        torch.save({**state, "args": value}, source / MODEL_FILE)
        assert_import_fails(source, tmp_path, rf"{MODEL_FILE}' refers to '\w+\.{name}'")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("layer_01-model_states.pt", "with pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "MoE"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_error_names_unsupported_files(tmp_path, name, message):
    source = copy_tag(tmp_path)
    (source / name).touch()
    assert_import_fails(source, tmp_path, f"{message}.*{name}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mp_world_size": 2}, "tensor, pipeline or sequence parallelism"),
        ({"param_shapes": None}, "stage 0"),
        ({"ds_config": {"optimizer": {"type": "Lamb"}}}, "optimizer.type is 'Lamb'"),
        ({"param_shapes": [dict.fromkeys("abc", (1,))] * 2}, "not of one save"),
        ({"module": []}, "do not have the expected structure"),
    ],
)
def test_error_names_unsupported_settings(tmp_path, overrides, message):
    source = copy_tag(tmp_path)
    update_file(source / MODEL_FILE, **overrides)
    assert_import_fails(source, tmp_path, message)


@pytest.mark.parametrize("case", ["zero2-fp32", "zero3-fp32"])
def test_error_names_each_missing_or_truncated_file(tmp_path, case):
    source = copy_tag(tmp_path, case)
    paths = sorted(source.iterdir())
    assert len(paths) >= 3
    for path in paths:
        data = path.read_bytes()
        for size in (0, len(data) // 2, len(data) - 30):
            path.write_bytes(data[:size])
            assert_import_fails(source, tmp_path, f"{path.name}' is truncated")
        path.unlink()
        assert_import_fails(source, tmp_path, f"{path.name}' is missing")
        path.write_bytes(data)


def test_rejects_rank_files_of_different_steps(tmp_path):
    source = copy_tag(tmp_path)
    state = read_nested_tensors(open_torch_file(source / OPTIMIZER_FILE))["optimizer_state_dict"]
    state["base_optimizer_state"]["state"][0]["step"] += 1
    keys = ("base_optimizer_state", "single_partition_of_fp32_groups", "partition_count")
    torch.save({"optimizer_state_dict": {key: state[key] for key in keys}}, source / OPTIMIZER_FILE)
    assert_import_fails(source, tmp_path, "not of one save: the ranks have step counts")


def test_read_error_during_write_leaves_no_output(tmp_path):
    with mock.patch.object(StoredTensor, "iter_chunks", side_effect=OSError("disk failure")):
        for case in ("zero2-fp32", "trainer-zero2/checkpoint-4"):
            assert_import_fails(FOREIGN_DATA / case, tmp_path, "disk failure")


def test_rejects_invalid_arguments(tmp_path):
    source, imported = FOREIGN_DATA / "zero2-fp32", tmp_path / "imported"
    assert_import_fails(tmp_path / "absent", tmp_path, "is not a directory")
    assert_import_fails(tmp_path, tmp_path, "has neither DeepSpeed's")
    assert_import_fails(source, tmp_path, "apply only to a stock Trainer", "--frozen", "up.*")
    run_command("import", source, imported)
    assert_import_fails(imported, tmp_path, "is a Shardline checkpoint")
    with pytest.raises(SystemExit, match=r"is not empty: it has 'manifest\.json'"):
        run_command("import", source, imported)
    assert "all checksums match" in run_command("inspect", imported)
    (tmp_path / ".metadata").touch()
    assert_import_fails(tmp_path, tmp_path, r"torch\.distributed\.checkpoint")


@pytest.mark.parametrize(("numel", "message"), [(3, "ends before"), (5, "continues after")])
def test_builder_rejects_data_of_another_size(tmp_path, numel, message):
    dtype = _native.DType.FLOAT32
    parameters = [_native.ImportedParameter("weight", [4], dtype, 0, dtype)]
    chunks = itertools.chain([to_dlpack_capsule(torch.ones(numel))], itertools.repeat(None))
    layout = _native.ExportLayout(False, [], {})
    with pytest.raises(shardline.CheckpointError, match=message):
        _native.build_checkpoint(
            tmp_path, parameters, 0, 0, None, False, [], layout, lambda: next(chunks)
        )
    assert not list(tmp_path.iterdir())


def test_common_objects_in_the_client_state_become_plain_values(rank):
    source = copy_tag(rank.directory)
    state = read_nested_tensors(open_torch_file(source / MODEL_FILE))
    array = np.asfortranarray(np.arange(6, dtype=np.uint32).reshape(2, 3))
    args = argparse.Namespace(path=Path("/data/set"), device=torch.device("cuda", 1))
    torch.save({**state, "args": args, "array": array}, source / MODEL_FILE)
    run_command("import", source, rank.directory / "imported")
    extra = rank.create_engine(foreign.TiedModel(seed=0)).load(rank.directory / "imported")
    assert extra["client_state"]["args"] == {"path": "/data/set", "device": "cuda:1"}
    np.testing.assert_array_equal(extra["client_state"]["array"], array, strict=True)


def test_rejects_export_of_source_without_frozen_parameters(tmp_path):
    run_command("import", FOREIGN_DATA / "zero2-no-frozen", tmp_path / "imported")
    with pytest.raises(
        SystemExit, match="exclude_frozen_parameters, so it does not contain the full model"
    ):
        run_command("export", tmp_path / "imported", tmp_path / "export")
