"""The page of `grpo compare`: several runs' settings, curves and paired differences."""

import json
import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_core.evals.run_comparison import RunComparison
from grpo_core.storage.early_stop_rules import CURVE_REWARD
from grpo_core.storage.run_folder import RunFolder
from grpo_core.storage.run_logs import read_log
from grpo_core.utils.files import write_text
from tasks.report.filters import templates

_CURVES = {
    CURVE_REWARD: "Held-out reward",
    "reward": "Reward",
    "reward_with_skipped": "Reward, with skipped prompts",
    "entropy": "Entropy",
    "completion_length": "Length, tokens",
    "kl": "KL",
    "teacher_kl": "KL from the teacher",
}
_MOST_POINTS = 300
_GOLDEN_ANGLE = 137.5  # Degrees of hue, which keep any number of colours apart.

Point = tuple[float, float]  # A step and a value.


@dataclass(frozen=True)
class Overlay:
    """One metric of all runs, on the same axes. `lines` has each run's points for an SVG polyline, in percent."""

    lines: list[str]
    low: float
    high: float
    last_step: int

    @classmethod
    def of(cls, logs: list[list[dict[str, Any]]], key: str) -> "Overlay | None":
        """Return None if no run has measured `key`."""
        curves = [_thinned([(line["step"], line[key]) for line in log if line.get(key) is not None]) for log in logs]
        values = [value for curve in curves for _, value in curve]
        if not values or (key == "kl" and not any(values)):
            return None
        low = min(values)
        high = max(values)
        last_step = max(1, *(math.ceil(curve[-1][0]) for curve in curves if curve))

        def place(step: float, value: float) -> str:
            y = 100 * (high - value) / (high - low) if high > low else 50
            return f"{100 * step / last_step:.2f},{y:.2f}"

        return cls([" ".join(place(*point) for point in curve) for curve in curves], low, high, last_step)


def write_comparison(comparison: RunComparison, path: Path) -> None:
    """Write the page, which needs no server and runs no script."""
    folders = [RunFolder(Path(run.run_dir)) for run in comparison.runs]
    logs = [[*read_log(folder.metrics), *read_log(folder.curve)] for folder in folders]
    overlays = {title: Overlay.of(logs, key) for key, title in _CURVES.items()}
    pages = templates()
    pages.filters["as_json"] = lambda value: json.dumps(value, ensure_ascii=False)
    page = pages.get_template("side_by_side.html").render(
        runs=comparison.runs,
        colours=[f"hsl({(215 + index * _GOLDEN_ANGLE) % 360:.0f} 65% 52%)" for index in range(len(folders))],
        overlays={title: overlay for title, overlay in overlays.items() if overlay},
    )
    write_text(path, page)


def _thinned(points: list[Point]) -> list[Point]:
    """A long run is drawn as the means of neighbouring steps."""
    width = math.ceil(len(points) / _MOST_POINTS) or 1
    runs_of_points = (points[start : start + width] for start in range(0, len(points), width))
    return [
        (statistics.fmean(step for step, _ in near), statistics.fmean(value for _, value in near))
        for near in runs_of_points
    ]
