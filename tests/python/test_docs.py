"""The documentation's snippets run as written, its configs parse, and its links resolve."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import shardline
from support import transformers_models as models
from support.models import Batch, compute_language_loss
from support.trainers import create_arguments, create_sequences, patch_launcher_environment

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HUB_NAME = "HuggingFaceTB/SmolLM2-135M"
DEEPSPEED = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
    "shardline": {"device": "cpu"},
}
AUTO = {
    **DEEPSPEED,
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
}
CPP_HEADERS = ("engine/data_parallel.h", "engine/engine.h", "engine/reducer/grad_bucket.h")
CPP_PARAMETERS = """shardline::Engine& engine, const shardline::Model& model,
    const shardline::Config& config, int parameter, shardline::TensorView gradient"""


class Snippet(NamedTuple):
    page: Path
    line: int
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def find_snippets(*languages):
    found = []
    for page in PAGES:
        text = page.read_text()
        for fence in FENCE.finditer(text):
            if fence[1] in languages:
                found.append(Snippet(page, text.count("\n", 0, fence.start(2)) + 1, fence[2]))
    assert found, languages
    return found


def add_requirement_marker(snippet):
    requirements = ["trl"] * ("import trl" in snippet.text) + ["accelerate"] * (
        ".hf" in snippet.text
    )
    return pytest.param(snippet, marks=pytest.mark.needs(*requirements))


@contextlib.contextmanager
def enter_snippet_directory(rank, snippet):
    """Creates the files that snippets reference. A local directory replaces the Hub."""
    if rank.index == 0:
        for config in shutil.copytree(ROOT / "configs", rank.directory / "configs").iterdir():
            config.write_text(f"{config.read_text()}\ndevice: cpu\n")
        deepspeed = AUTO if "TrainerValues" in snippet.text else DEEPSPEED
        (rank.directory / "ds_config.json").write_text(json.dumps(deepspeed))
        if HUB_NAME in snippet.text:
            models.create_llama().save_pretrained(rank.directory / HUB_NAME)
    torch.distributed.barrier()
    previous_directory = Path.cwd()
    os.chdir(rank.directory)
    try:
        with patch_launcher_environment(rank):
            yield
    finally:
        os.chdir(previous_directory)


class SnippetNamespace(dict):
    """Lazily creates the variables that a snippet assumes are defined."""

    def __init__(self, rank):
        super().__init__(shardline=shardline, torch=torch)
        self._factories = {
            "model": models.create_llama,
            "data": lambda: create_sequences(8),
            "loader": lambda: torch.utils.data.DataLoader(self["data"], batch_size=4),
            "args": lambda: create_arguments(rank, max_steps=1),
            "engine": lambda: rank.create_engine(self["model"]),
            "scheduler": lambda: torch.optim.lr_scheduler.StepLR(self["engine"].optimizer, 1),
            "epoch": lambda: 0,
            "experts": torch.nn.Identity,
            "rows_sorted_by_rank": lambda: torch.ones(3, 4),
            "counts": lambda: [3],
        }

    def __missing__(self, name):
        self[name] = self._factories[name]()
        return self[name]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "snippet", list(map(add_requirement_marker, find_snippets("python"))), ids=str
)
def test_python_snippet_runs_and_its_engine_trains(rank, snippet):
    namespace = SnippetNamespace(rank)
    with enter_snippet_directory(rank, snippet):
        exec(compile("\n" * (snippet.line - 1) + snippet.text, snippet.page, "exec"), namespace)
    engine = namespace["trainer"].engine if "trainer" in namespace else namespace.get("engine")
    if engine is not None:
        engine = getattr(engine, "core", engine)
        engine.backward(
            compute_language_loss(namespace["model"], Batch(rank.index))
        )  # This calls a hook.
        assert engine.step().grad_norm > 0
        engine.close()


@pytest.mark.launcher
@pytest.mark.parametrize("snippet", find_snippets("yaml", "json"), ids=str)
def test_config_snippet_parses(snippet, tmp_path):
    (tmp_path / "config").write_text(snippet.text)
    shardline.load_config(tmp_path / "config")


@pytest.mark.launcher
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_cpp_snippets_compile():
    source = "".join(f'#include "{header}"\n' for header in CPP_HEADERS)
    for index, (page, line, text) in enumerate(find_snippets("cpp")):
        source += f'void snippet{index}({CPP_PARAMETERS}) {{\n#line {line} "{page}"\n{text}}}\n'
    command = ["g++", "-std=c++20", "-fsyntax-only", f"-I{ROOT}", "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def read_prose(page):
    return FENCE.sub("", page.read_text())


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.launcher
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken.append(link)
    assert not broken


@pytest.mark.launcher
def test_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read_prose(PAGES[0])
    ] == []
