"""Whether the evidence is strong enough to promote the candidate."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from grpo_core.config import GateSettings


class Verdict(BaseModel):
    promoted: bool
    reason: str
    baseline: float | None = None
    candidate: float | None = None
    gain_lower_bound: float | None = None
    gate_rows: int = 0


def judge(evaluation: Iterable[dict[str, Any]], gate: GateSettings, *, had_signal: bool = True) -> Verdict:
    """Apply a one-sided paired t-test to the lines of `evaluation.jsonl`."""
    pairs = _paired_by_prompt(evaluation)
    if not pairs:
        reason = "There is no scored held-out row to judge by. Set data.holdout or data.eval."
        return Verdict(promoted=False, reason=reason)
    baseline, candidate = (statistics.fmean(side) for side in zip(*pairs, strict=True))
    count, bound = len(pairs), _lower_bound([after - before for before, after in pairs], gate.confidence)
    promoted = False
    if not had_signal:
        reason = "No group gave any signal in training, so the model has learned nothing."
    elif bound is None or count < gate.min_rows:
        reason = f"Only {count} held-out prompts were scored, and gate.min_rows is {gate.min_rows}. Hold out more."
    else:
        promoted = bound > gate.margin
        reason = (
            f"The gain on {count} held-out prompts is {candidate - baseline:+.3f}, and at least {bound:+.3f} with "
            f"{gate.confidence * 100:g}% confidence, which is {'' if promoted else 'not '}above the margin "
            f"of {gate.margin:g}."
        )
    return Verdict(
        promoted=promoted,
        reason=reason,
        baseline=baseline,
        candidate=candidate,
        gain_lower_bound=bound,
        gate_rows=count,
    )


def _paired_by_prompt(evaluation: Iterable[dict[str, Any]]) -> list[tuple[float, float]]:
    """A prompt that is in the data twice is still one piece of evidence."""
    by_prompt = defaultdict(list)
    for line in evaluation:
        pair = (line["baseline"]["reward"], line["candidate"]["reward"])
        if None not in pair:
            by_prompt[line["prompt_id"]].append(pair)
    return [
        (statistics.fmean(before for before, _ in pairs), statistics.fmean(after for _, after in pairs))
        for pairs in by_prompt.values()
    ]


def _lower_bound(gains: list[float], confidence: float) -> float | None:
    from scipy.special import stdtrit

    if len(gains) < 2:
        return None
    standard_error = statistics.stdev(gains) / math.sqrt(len(gains))
    return statistics.fmean(gains) - float(stdtrit(len(gains) - 1, confidence)) * standard_error
