"""Compares measurements with the targets."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from .cases import CASES, Case, Target
from .models import MAX_GRAD_NORM
from .modes import MODES

# Rounding differs between engines and training amplifies it, so only the first steps can agree.
COMPARED_STEPS = 4
LOSS_TOLERANCE = 0.002
NORM_TOLERANCE = 0.05


@dataclass(frozen=True)
class Score:
    case: str
    target: Target
    peer: str
    shardline_value: float
    peer_value: float
    # The value that is compared with the target's goal.
    value: float
    is_met: bool


def get_finished_runs(result: dict[str, Any]) -> dict[str, Any]:
    return {mode: run for mode, run in result["modes"].items() if "error" not in run}


def get_median(run: dict[str, Any], key: str) -> float:
    return float(statistics.median(trial[key] for trial in run["trials"]))


def get_metric(result: dict[str, Any], mode: str, metric: str) -> float:
    run = result["modes"][mode]
    if metric == "added":
        return get_median(run, "iteration") - get_median(result["modes"]["plain"], "iteration")
    if metric in ("read", "written"):
        return float(statistics.mean(trial[metric] for trial in run["trials"]) / result["trained"])
    if metric.endswith(" rate"):
        return get_median(run, "size") / get_median(run, metric.removesuffix(" rate"))
    return get_median(run, metric)


def compute_score(case: str, result: dict[str, Any], target: Target) -> Score | None:
    """Scores against the best peer by the target's metric. Returns None if a side did not run."""
    runs, metric = get_finished_runs(result), target.metric
    peers = {peer for peer in target.peers if peer in runs}
    if target.mode not in runs or not peers or (metric == "added" and "plain" not in runs):
        return None
    is_rate = metric.endswith(" rate")
    peer = (max if is_rate else min)(peers, key=lambda mode: get_metric(result, mode, metric))
    shardline_value, peer_value = (
        get_metric(result, target.mode, metric),
        get_metric(result, peer, metric),
    )
    if metric == "written":
        value, is_met = shardline_value, shardline_value <= target.goal
    elif metric == "added":
        value, is_met = (
            shardline_value / peer_value if peer_value > 0 else math.nan,
            shardline_value <= target.goal * peer_value,
        )
    else:
        value = (
            shardline_value / result["disk"][metric.removesuffix(" rate")]
            if is_rate
            else peer_value / shardline_value
        )
        is_met = value >= target.goal
    return Score(case, target, peer, shardline_value, peer_value, value, is_met)


def select_modes(case: Case, results: dict[str, Any]) -> tuple[str, ...]:
    """Returns the case's modes, and the peers that were fastest in its screening case."""
    if case.screening_case is None:
        return case.modes
    screening_case = CASES[case.screening_case]
    peers: list[str] = []
    for target in case.targets:
        if target.metric in ("iteration", "step"):
            runs = (
                get_finished_runs(results[case.screening_case])
                if case.screening_case in results
                else {}
            )
            times = {p: get_median(runs[p], target.metric) for p in target.peers if p in runs}
            screened_peers = [peer for peer in target.peers if peer in screening_case.modes]
            peers += [min(times, key=times.__getitem__)] if times else screened_peers
    return tuple(dict.fromkeys((case.modes[0], *peers, *case.modes)))


def compute_deviation(result: dict[str, Any], mode: str, series: str) -> float:
    """Returns the maximum relative deviation of losses or norms from the first exact mode."""
    runs = get_finished_runs(result)
    values = result["modes"][mode][series]
    reference = next(
        (run[series] for name, run in runs.items() if MODES[name].exact and run[series]), values
    )
    pairs = zip(values[:COMPARED_STEPS], reference, strict=False)
    deviations = [abs(actual / expected - 1) for actual, expected in pairs]
    return max(deviations, default=0) if all(map(math.isfinite, deviations)) else math.inf


def find_problems(case: str, result: dict[str, Any]) -> list[str]:
    """Returns the problems that make the case's results incomplete or not comparable."""
    problems = []
    for mode, run in result["modes"].items():
        if "error" in run:
            problems.append(f"{case}: {mode} failed: {run['error']}")
            continue
        if not all(MAX_GRAD_NORM < norm < math.inf for norm in run["norms"]):
            problems.append(f"{case}: {mode} skipped a step or did not clip one")
        for series, tolerance in (("losses", LOSS_TOLERANCE), ("norms", NORM_TOLERANCE)):
            if (
                MODES[mode].exact
                and (deviation := compute_deviation(result, mode, series)) > tolerance
            ):
                problems.append(f"{case}: the {series} of {mode} are off by {deviation:.1%}")
    return problems


def sort_cases(results: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return [(name, results[name]) for name in CASES if name in results]
