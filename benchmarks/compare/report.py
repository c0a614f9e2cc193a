"""Formats the results as Markdown."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from . import scores
from .cases import CASES, Target
from .models import WORKLOADS
from .modes import MODES

_METHOD = """\
Times are medians over trials, with the range in brackets. A trial is a run of full iterations and
its final drain. "Step" is `step()` with the wait for all that it started. The ceiling is the ratio
that an engine with no cost would reach. Peak RSS is the largest rank's, after warm-up. Disk bytes
are per trained parameter and step. The loss gap covers the first {steps} steps. Trials in one
group were interleaved, and groups ran one after another for lack of memory. A save includes an
fsync of every file and directory, which the benchmark adds for all backends, and a load starts with
those files dropped from the page cache. On a CPU, Reflow in RAM runs only because the benchmark
supplies the event class that DeepSpeed's CPU accelerator does not provide. DeepSpeed saves with its
default writer, since its fast one needs a CUDA driver.

On a CPU, work that a GPU would do falls on the same cores and inflates the peers' backward, so an
iteration's ratio says nothing about a GPU. The step is what a GPU's host also pays."""


def format_results(results: dict[str, Any]) -> str:
    cases = scores.sort_cases(results)
    rows = [
        _format_target_row(name, result, t) for name, result in cases for t in CASES[name].targets
    ]
    header = "Model|Case|Best peer|Peer|Shardline|Result|Target|Status|Ceiling|RSS of the peer's"
    parts = ["# Shardline compared with its peers", format_table(header, rows, text_columns=3)]
    parts.append(_METHOD.format(steps=scores.COMPARED_STEPS))
    if problems := [line for name, result in cases for line in scores.find_problems(name, result)]:
        parts += ["## Problems", "\n".join(f"- {line}" for line in problems)]
    for name, result in cases:
        case = CASES[name]
        parts += [
            f"## {name}: {WORKLOADS[result['workload']].title}",
            f"{result['parameters'] / 1e6:.1f}M parameters, {result['trained'] / 1e6:.1f}M trained."
            f" Ranks: {case.world_size}. {result['machine']}. Took {result['seconds']:.0f} s.",
            _format_checkpoint_table(result)
            if case.checkpoints
            else _format_training_table(result),
        ]
    return "\n\n".join(parts) + "\n"


def format_table(header: str, rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    titles = header.split("|")
    rule = ["---" if column < text_columns else "--:" for column in range(len(titles))]
    padded = ([*row, *[""] * (len(titles) - len(row))] for row in (titles, rule, *rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def _get_title(mode: str, checkpoints: bool) -> str:
    return "torch.distributed.checkpoint" if checkpoints and mode == "fsdp2" else MODES[mode].title


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{1 if abs(seconds) < 0.1 else 0}f}"


def _format_median_and_range(run: dict[str, Any], key: str) -> str:
    samples = [trial[key] for trial in run["trials"]]
    low, high = format_milliseconds(min(samples)), format_milliseconds(max(samples))
    return f"{format_milliseconds(scores.get_median(run, key))} ({low}-{high})"


def _format_target_row(name: str, result: dict[str, Any], target: Target) -> list[str]:
    row = [WORKLOADS[result["workload"]].title, target.title]
    score = scores.compute_score(name, result, target)
    if score is None:
        ran = target.mode in scores.get_finished_runs(result)
        return [*row, "no peer ran" if ran else "not measured"]
    measurements, outcome = (score.peer_value, score.shardline_value), (score.value, target.goal)
    if target.metric == "written":
        cells = [f"{value:.1f}" for value in (*measurements, *outcome)]
    elif target.metric.endswith(" rate"):
        cells = [f"{rate / 1e9:.2f} GB/s" for rate in measurements] + [f"{x:.0%}" for x in outcome]
    else:
        template = "{:.0%}" if target.metric == "added" else "{:.2f}x"
        cells = [f"{format_milliseconds(x)} ms" for x in measurements] + [
            template.format(x) for x in outcome
        ]
    if target.metric in ("written", "added"):
        cells[-1] = f"at most {cells[-1]}"
    runs = scores.get_finished_runs(result)
    ceiling = ""
    if target.metric == "iteration" and "compute" in runs:
        ceiling = f"{score.peer_value / scores.get_median(runs['compute'], 'iteration'):.2f}x"
    rss_ratio = runs[target.mode]["peak_rss"] / runs[score.peer]["peak_rss"]
    status = "met" if score.is_met else "**missed**"
    if math.isnan(score.value):
        status = "within noise"
    return [
        *row,
        _get_title(score.peer, CASES[name].checkpoints),
        *cells,
        status,
        ceiling,
        f"{rss_ratio:.0%}",
    ]


def _format_training_table(result: dict[str, Any]) -> str:
    runs = scores.get_finished_runs(result)
    compute_seconds = scores.get_median(runs["compute"], "iteration") if "compute" in runs else None
    rows = [
        [
            MODES[mode].title,
            _format_median_and_range(run, "iteration"),
            f"{scores.get_median(run, 'iteration') / compute_seconds:.2f}x"
            if compute_seconds
            else "",
            _format_median_and_range(run, "step") if run["norms"] else "",
            format_milliseconds(scores.get_median(run, "cpu")),
            f"{run['peak_rss'] / 1e9:.2f}",
            " + ".join(
                f"{scores.get_metric(result, mode, key):.1f}" for key in ("read", "written")
            ),
            f"{scores.compute_deviation(result, mode, 'losses'):.2%}" if run["norms"] else "",
            str(run["group"]),
        ]
        for mode, run in runs.items()
    ]
    header = "Backend|Iteration ms|Of the limit|Step ms|CPU ms|Peak RSS GB|Disk read + written"
    return format_table(f"{header}|Loss gap|Group", rows)


def _format_checkpoint_table(result: dict[str, Any]) -> str:
    write, read = (f"{result['disk'][key] / 1e9:.2f}" for key in ("save", "load"))
    rows = [["The disk", "", "", write, "", read]]
    for mode, run in scores.get_finished_runs(result).items():
        row = [_get_title(mode, checkpoints=True), f"{scores.get_median(run, 'size') / 1e9:.2f}"]
        for key in ("save", "load"):
            row += [
                _format_median_and_range(run, key),
                f"{scores.get_metric(result, mode, f'{key} rate') / 1e9:.2f}",
            ]
        rows.append([*row, f"{run['peak_rss'] / 1e9:.2f}", str(run["group"])])
    return format_table("Backend|GB|Save ms|GB/s|Load ms|GB/s|Peak RSS GB|Group", rows)
