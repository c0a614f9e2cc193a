"""Formats a sweep's results as Markdown."""

import statistics
from typing import Any

from .. import scores
from ..modes import MODES
from ..report import format_milliseconds, format_table

_BANDWIDTH_TITLES = {
    "host_to_device": "PCIe, host to device",
    "device_to_host": "PCIe, device to host",
    "dram": "DRAM, read + written",
    "read": "Disk, read",
    "write": "Disk, write",
}
_HEADER = "Backend|Tokens|Micro-batches|Iteration ms|Relative time|GPU GB|RAM GB|Loss gap|Norm gap"
_METHOD = f"""\
Tokens are per micro-batch. An iteration is all micro-batches and the step, in steady state; the
table gives the median and the range. Relative time is over that of the case's first backend. GPU
memory is the peak of torch's live tensors plus all that is in use outside torch's allocator. RAM is
the peak resident set. The gaps are the largest relative differences from the first backend in the
first {scores.COMPARED_STEPS} steps."""


def format_results(results: dict[str, Any]) -> str:
    rates = results["bandwidth"]
    rows = [
        [text, f"{rates[key] / 1e9:.1f}"] for key, text in _BANDWIDTH_TITLES.items() if key in rates
    ]
    parts = ["# Shardline compared with its peers", results["machine"]]
    parts += [format_table("Measured bandwidth|GB/s", rows), _METHOD]
    for case in results["cases"].values():
        parts += [
            f"## {case['title']}",
            f"{case['parameters'] / 1e6:.1f}M parameters, {case['trained'] / 1e6:.1f}M trained.",
            format_table(
                _HEADER, [row for shape in case["shapes"] for row in _format_rows(case, shape)]
            ),
        ]
    for title, lines in (
        ("Problems", find_problems(results)),
        ("Not measured", _list_missing(results)),
    ):
        if lines:
            parts += [f"## {title}", "\n".join(f"- {line}" for line in lines)]
    return "\n\n".join(parts) + "\n"


def find_problems(results: dict[str, Any]) -> list[str]:
    """Failures, and losses or norms that disagree."""
    cases = results["cases"].items()
    problems = [line for name, case in cases for line in scores.find_problems(name, case)]
    return [*results["errors"], *problems]


def _find_trial(run: dict[str, Any], shape: dict[str, int]) -> dict[str, Any] | None:
    return next((t for t in run["trials"] if all(t[key] == shape[key] for key in shape)), None)


def _format_rows(case: dict[str, Any], shape: dict[str, int]) -> list[list[str]]:
    trials = {mode: _find_trial(run, shape) for mode, run in case["modes"].items()}
    reference = next(iter(trials.values()))
    rows = []
    for mode, trial in trials.items():
        if trial is None:
            continue
        samples = trial["iteration_seconds"]
        median = statistics.median(samples)
        low, high = format_milliseconds(min(samples)), format_milliseconds(max(samples))
        ratio = reference and median / statistics.median(reference["iteration_seconds"])
        rows.append(
            [
                MODES[mode].title,
                f"{shape['token_count']:,}",
                str(shape["micro_batch_count"]),
                f"{format_milliseconds(median)} ({low}-{high})",
                f"{ratio:.2f}x" if ratio else "",
                f"{trial['peak_gpu_memory'] / 1e9:.1f}" if trial["peak_gpu_memory"] else "",
                f"{trial['peak_rss'] / 1e9:.1f}",
                *(
                    f"{scores.compute_deviation(case, mode, key):.2%}"
                    for key in ("losses", "norms")
                ),
            ]
        )
    return rows


def _list_missing(results: dict[str, Any]) -> list[str]:
    lines = []
    for name, case in results["cases"].items():
        for mode, run in case["modes"].items():
            missing = [shape for shape in case["shapes"] if _find_trial(run, shape) is None]
            shapes = [f"{s['micro_batch_count']} x {s['token_count']} tokens" for s in missing]
            if shapes:
                lines.append(f"{name}, {mode}: {', '.join(shapes)}")
    return lines
