"""Removes each of the engine's stream waits in turn, and reports whether a simulator test fails.

It edits the sources in place and restores them, so run it in a clean checkout, after `make build`.
Arguments of the form FILE:LINE select the waits to remove.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE_DIRECTORIES = ("accelerator/cuda", "comm", "engine")
# A stream's or a pipeline's wait for an event.
WAIT_PATTERN = re.compile(r"[\w.>()-]+(?:\.|->)wait_event\([^;]*;")
SUITES = (
    ("engine_test", "*Ordering*/simulated"),
    ("simulated_test", "*"),
    ("engine_test", "*/simulated:-*Ordering*:*AnyFailed*"),
)


def find_waits() -> Iterator[tuple[Path, re.Match[str]]]:
    for directory in SOURCE_DIRECTORIES:
        for path in sorted(Path(directory).rglob("*.cpp")):
            yield from ((path, match) for match in WAIT_PATTERN.finditer(path.read_text()))


def find_first_failure() -> str | None:
    subprocess.run(["ninja", "-C", "build", *dict(SUITES)], check=True, capture_output=True)
    for program, cases in SUITES:
        command = [f"tests/cpp/{program}", f"--gtest_filter={cases}", "--gtest_break_on_failure"]
        try:
            run = subprocess.run(command, cwd="build", capture_output=True, text=True, timeout=180)
        except subprocess.TimeoutExpired:
            return f"{program} hangs"
        if run.returncode != 0:
            return str(re.findall(r"RUN +\] (\S+)", run.stdout)[-1])
    return None


def main() -> None:
    for path, match in list(find_waits()):
        location = f"{path}:{match.string.count(chr(10), 0, match.start()) + 1}"
        if sys.argv[1:] and location not in sys.argv[1:]:
            continue
        try:
            path.write_text(match.string[: match.start()] + "{}" + match.string[match.end() :])
            print(f"{location:<38}{find_first_failure() or 'NOT DETECTED'}", flush=True)
        finally:
            path.write_text(match.string)


if __name__ == "__main__":
    main()
