"""Kills ranks during exports. SHARDLINE_TEST_KILLS sets the number of kills."""

import contextlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardline
from support.models import Vectors

KILL_COUNT = int(os.environ.get("SHARDLINE_TEST_KILLS", "5"))
FORK = multiprocessing.get_context("fork")
WEIGHT_FILES = ("model.safetensors", "head/model.safetensors")


class VersionedModel(Vectors):
    """Each of its files holds the version."""

    def set_version(self, version):
        self.version = version
        with torch.no_grad():
            for vector in self.vectors:
                vector.fill_(version)

    def save_pretrained(self, directory):
        Path(directory, "head").mkdir()
        Path(directory, "config.json").write_text(json.dumps({"version": self.version}))
        for name, vector in zip(WEIGHT_FILES, self.vectors, strict=True):
            save_file({"vector": vector}, Path(directory, name))


@contextlib.contextmanager
def start_ranks(rank, body):
    rendezvous = tempfile.mkdtemp(dir=rank.directory)

    def run_rank(index):
        os.environ.update(RANK=str(index), WORLD_SIZE="2", SHARDLINE_RENDEZVOUS=rendezvous)
        rank.index = index
        body()

    processes = [FORK.Process(target=run_rank, args=[index]) for index in range(2)]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def get_exit_codes(processes):
    for process in processes:
        process.join(60)
    return {process.exitcode for process in processes}


@pytest.mark.launcher
@pytest.mark.timeout(300 + 5 * KILL_COUNT)
def test_kills_during_exports_lose_nothing(rank):
    directory = rank.directory / "out"
    (directory / "checkpoint-1").mkdir(parents=True)
    (directory / "checkpoint-1/model.safetensors").write_text("unrelated")
    finished_version, duration = FORK.RawValue("i", 0), FORK.RawValue("d", 0)
    is_exporting = FORK.RawArray("i", 2)

    def verify_export():
        version = json.loads((directory / "config.json").read_text())["version"]
        assert version >= finished_version.value
        for name in WEIGHT_FILES:
            assert load_file(directory / name)["vector"].tolist() == [version] * 5000
        assert (directory / "checkpoint-1/model.safetensors").read_text() == "unrelated"

    def export_versions(first_version, version_count, second_export=None):
        if rank.index == 0 and finished_version.value:
            verify_export()
        engine = rank.create_engine(model := VersionedModel(5000, 5000), 3)
        with contextlib.suppress(shardline.CommError):
            for version in itertools.islice(itertools.count(first_version), version_count):
                model.set_version(version)
                is_exporting[rank.index], start_time = True, time.monotonic()
                if version == first_version + 1 and rank.index == 0:
                    second_export.release()
                engine.export(directory)
                is_exporting[rank.index] = False
                finished_version.value, duration.value = version, time.monotonic() - start_time

    generator, kill_count = random.Random(1), 0
    while kill_count < KILL_COUNT:
        arguments = finished_version.value + 2, None, FORK.Semaphore(0)
        killed_ranks = generator.choice([[0], [1], [0, 1]])
        with start_ranks(rank, lambda a=arguments: export_versions(*a)) as processes:
            assert arguments[2].acquire(timeout=60)
            time.sleep(generator.random() * duration.value)
            for index in killed_ranks:
                processes[index].kill()
            assert get_exit_codes(processes) <= {0, -signal.SIGKILL}
        kill_count += all(is_exporting[index] for index in killed_ranks)

    with start_ranks(rank, lambda: export_versions(finished_version.value + 2, 1)) as processes:
        assert get_exit_codes(processes) == {0}
    files = {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}
    others = {"config.json", "model.safetensors.index.json", "checkpoint-1/model.safetensors"}
    assert files == {*WEIGHT_FILES, *others}
    assert not any(path.is_symlink() or path.name[0] == "." for path in directory.rglob("*"))
