"""Runs clang-tidy on C++ sources: tidy.py BUILD_DIRECTORY SOURCE...

The sources of a unity file are concatenated, because some checks look only at the main file. If
that reports a diagnostic, they are checked one by one, so that it has the right file and line.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIDY_COMMAND = [
    "clang-tidy",
    "--quiet",
    f"--config-file={ROOT / '.clang-tidy'}",
    "--extra-arg=-fno-caret-diagnostics",
]


@dataclass
class Batch:
    """The sources of one translation unit, and its compiler flags."""

    sources: list[Path]
    flags: list[str]


def read_batches(build_directory: Path, sources: set[Path]) -> list[Batch]:
    """Returns batches that cover `sources`, the largest first."""
    batches = []
    remaining = set(sources)
    for entry in json.loads((build_directory / "compile_commands.json").read_text()):
        paths = [entry["file"]]
        if "/Unity/" in entry["file"]:
            paths = re.findall(r'#include "(.+)"', Path(entry["file"]).read_text())
        if members := sorted(remaining & {Path(path).resolve() for path in paths}):
            arguments = shlex.split(entry["command"])
            batches.append(Batch(members, arguments[1 : arguments.index("-o")]))
            remaining -= set(members)
    # Sources that this build does not compile, such as stubs and fuzzers.
    batches += [Batch([source], ["-std=c++20", f"-I{ROOT}"]) for source in sorted(remaining)]
    return sorted(batches, key=lambda batch: -len(batch.sources))


def run_clang_tidy(source: Path, flags: list[str]) -> subprocess.CompletedProcess[str]:
    command = [*TIDY_COMMAND, str(source), "--", *flags]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def check_batch(batch: Batch, joined_path: Path) -> bool:
    if len(batch.sources) > 1:
        joined_path.write_text("".join(source.read_text() for source in batch.sources))
        if run_clang_tidy(joined_path, batch.flags).returncode == 0:
            return True
        print(f"Checking the sources in {joined_path} one by one.", flush=True)

    results = [run_clang_tidy(source, batch.flags) for source in batch.sources]
    failures = [result for result in results if result.returncode != 0]
    print("".join(failure.stdout for failure in failures), end="", flush=True)
    return not failures


def main() -> int:
    build_directory, *sources = (Path(argument).resolve() for argument in sys.argv[1:])
    scratch_directory = build_directory / "tidy"
    scratch_directory.mkdir(exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        checks = [
            pool.submit(check_batch, batch, scratch_directory / f"{index}.cpp")
            for index, batch in enumerate(read_batches(build_directory, set(sources)))
        ]
    return 0 if all(future.result() for future in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
