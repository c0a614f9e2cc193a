"""The main suite's times as bars, one panel for each model."""

from pathlib import Path
from typing import Any

from . import scores
from .cases import CASES
from .models import WORKLOADS
from .modes import MODES

_SHARDLINE_COLOR, _PEER_COLOR = "#1f6feb", "#b1b8c0"


def draw_chart(results: dict[str, Any], path: Path) -> None:
    """Writes nothing if no charted case has run."""
    import matplotlib
    from matplotlib.figure import Figure

    panels: dict[str, list[scores.Score]] = {}
    for name, result in scores.sort_cases(results):
        for target in CASES[name].targets if CASES[name].suite == "main" else ():
            score = scores.compute_score(name, result, target)
            if score and target.metric in ("iteration", "step"):
                panels.setdefault(WORKLOADS[result["workload"]].title, []).append(score)
    if not panels:
        return

    height = 1.3 + 0.5 * max(map(len, panels.values()))
    figure = Figure(figsize=(6 * len(panels), height), layout="constrained")
    for column, (title, rows) in enumerate(panels.items(), start=1):
        rows.sort(key=lambda score: score.target.metric)
        _draw_panel(figure.add_subplot(1, len(panels), column), title, rows)
    machine = results[rows[0].case]["machine"].partition(";")[0]
    figure.supxlabel(f"Seconds, shorter is better. {machine}", fontsize=9)
    # Text stays text and ids stay fixed, which keeps the file and its diffs small.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardline"}):
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(axes: Any, title: str, rows: list[scores.Score]) -> None:
    positions = range(len(rows))
    peer_bars = axes.barh(
        [y - 0.2 for y in positions], [s.peer_value for s in rows], 0.38, color=_PEER_COLOR
    )
    shardline_bars = axes.barh(
        [y + 0.2 for y in positions],
        [s.shardline_value for s in rows],
        0.38,
        color=_SHARDLINE_COLOR,
    )
    peers = [MODES[score.peer].title.partition(",")[0] for score in rows]
    axes.bar_label(peer_bars, peers, padding=3, fontsize=8, color="#57606a")
    ratios = [f"Shardline, {score.value:.1f}x" for score in rows]
    axes.bar_label(
        shardline_bars, ratios, padding=3, fontsize=8, color=_SHARDLINE_COLOR, fontweight="bold"
    )
    axes.set_yticks(positions, [score.target.title for score in rows], fontsize=9)
    axes.set_xlim(0, 1.4 * max(max(score.shardline_value, score.peer_value) for score in rows))
    axes.invert_yaxis()
    axes.set_title(title)
    axes.spines[["top", "right"]].set_visible(False)
