"""Which of a sweep's variants are hopeless, and how a sweep ended."""

import math
from collections.abc import Iterable, Sequence

from grpo_core.evals.result import RunResult
from grpo_core.storage.early_stop_rules import CURVE_ERROR, CURVE_REWARD, Point
from grpo_core.storage.sweep import Sweep

_GRACE_SHARE = 1 / 3  # Of its steps, in which a slow starter is left alone.
_STANDARD_ERRORS = 2


class SweepResult(Sweep):
    """A sweep, with the run of its winner."""

    result: RunResult
    page: str | None = None  # The variants side by side.


def why_hopeless(curve: Sequence[Point], steps: int, rivals: Iterable[Sequence[Point]]) -> str | None:
    """Return the reason to stop a variant of `steps` steps, given its held-out curve so far and those of the others.

    Its best point so far has to be clearly below what another had reached after as many steps.
    """
    step = curve[-1]["step"] if curve else 0
    own = _best_until(curve, step)
    if own is None or not _GRACE_SHARE * steps <= step < steps:
        return None
    for rival in filter(None, (_best_until(points, step) for points in rivals)):
        noise = math.hypot(own.get(CURVE_ERROR) or 0, rival.get(CURVE_ERROR) or 0)
        if rival[CURVE_REWARD] - own[CURVE_REWARD] > _STANDARD_ERRORS * noise:
            return (
                f"By step {step} its best held-out reward was {own[CURVE_REWARD]:.3f}, and another's "
                f"{rival[CURVE_REWARD]:.3f}."
            )
    return None


def _best_until(curve: Sequence[Point], step: int) -> Point | None:
    """Step 0 is the starting model, which would vouch for a variant that has only ever fallen."""
    points = [point for point in curve if 0 < point["step"] <= step and point[CURVE_REWARD] is not None]
    return max(points, key=lambda point: point[CURVE_REWARD], default=None)
