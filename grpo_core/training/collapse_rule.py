"""The rule by which a collapse is noticed: pure functions of `metrics.jsonl`. docs/steering.md states it in words.

A solved task also loses its signal and its entropy, and a model that learns to be brief loses its length. What tells
them from a collapse is the reward, so no other sign counts unless the reward has slumped.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_core.storage.run_logs import comparable_reward

Line = Mapping[str, Any]

_STANDARD_ERRORS = 4
_ENTROPY_RISE = 2
_ENTROPY_FALL = 4
_LEAST_ENTROPY_CHANGE = 0.3  # In nats. Near zero, any ratio is noise.
_LENGTH_CHANGE = 3
_SHARE_RISE = 0.5
_CHANCE_OF_NO_SIGNAL = 1e-5


@dataclass(frozen=True)
class CollapseRule:
    """Judges a history: the lines of the steps that led to the present weights, oldest first."""

    window: int  # In steps.
    prompts_per_step: int
    has_shuffled_rows: bool = True  # If not, later rows may simply be harder.

    def signs(self, history: Sequence[Line]) -> list[str]:
        """Return what shows that the run has collapsed, as phrases for the user. None of them means that it has not."""
        lines = _scored(history)
        if len(lines) <= self.window:
            return []
        best, later = self._split_at_best(lines)
        limit = _level(best) - _margin(best)
        slump = list(itertools.takewhile(lambda line: _reward(line) < limit, reversed(later)))
        if len(slump) < self.window:
            return []

        recent = lines[-self.window :]
        symptoms = list(_symptoms_in_text(best, recent))
        is_beyond_noise = False
        if self.has_shuffled_rows:
            symptoms += [*_symptoms_in_length(best, recent), *self._lost_signal(best, later)]
            is_beyond_noise = self._is_beyond_noise(best, slump)
        if not symptoms and not is_beyond_noise:
            return []
        return [f"the reward fell from {_level(best):.3g} to {_level(recent):.3g}", *symptoms]

    def last_good_step(self, history: Sequence[Line]) -> int:
        """Return the latest step whose weights went on to a whole window of rewards near the best, or 0.

        The newest window does not count, since the harm may begin before it shows.
        """
        lines = _scored(history)
        if len(lines) <= self.window:
            return 0
        best, _ = self._split_at_best(lines)
        limit = _level(best) - _margin(best) / 2
        for start in reversed(range(len(lines) - 2 * self.window + 1)):
            if _level(lines[start : start + self.window]) >= limit:
                return lines[start]["step"] - 1
        return 0

    def _split_at_best(self, lines: Sequence[Line]) -> tuple[Sequence[Line], Sequence[Line]]:
        """Return the best two windows in a row before the newest window, and all that follows them.

        A young run has no such stretch. Its best beginning serves, which may be one step: one update can ruin a model.
        """
        length = 2 * self.window
        earlier_count = len(lines) - self.window
        totals = [0.0, *itertools.accumulate(map(_reward, lines))]

        def mean_reward(end: int) -> float:
            start = max(end - length, 0)
            return (totals[end] - totals[start]) / (end - start)

        first_end = length if earlier_count >= length else 1
        best_end = max(reversed(range(first_end, earlier_count + 1)), key=mean_reward)
        return lines[max(best_end - length, 0) : best_end], lines[best_end:]

    def _is_beyond_noise(self, best: Sequence[Line], slump: Sequence[Line]) -> bool:
        """A group counts as one draw, since the completions of one prompt tend to score alike."""
        variance = max(_variance(best), _variance(slump))
        standard_error = math.sqrt(variance * (1 / len(best) + 1 / len(slump)) / self.prompts_per_step)
        return _level(best) - _level(slump) > _STANDARD_ERRORS * standard_error

    def _lost_signal(self, best: Sequence[Line], later: Sequence[Line]) -> Iterator[str]:
        """Sparse rewards give runs of steps without signal by chance, so this is Fisher's exact test."""
        quiet_steps = len(list(itertools.takewhile(lambda line: not line["groups_with_signal"], reversed(later))))
        if quiet_steps < self.window:
            return
        with_signal = sum(line["groups_with_signal"] for line in best)
        best_groups = len(best) * self.prompts_per_step
        all_groups = best_groups + quiet_steps * self.prompts_per_step
        chance = math.prod((best_groups - drawn) / (all_groups - drawn) for drawn in range(with_signal))
        if chance < _CHANCE_OF_NO_SIGNAL:
            yield f"no group gave any signal for {quiet_steps} steps"


def _symptoms_in_text(best: Sequence[Line], recent: Sequence[Line]) -> Iterator[str]:
    before, now = _medians("entropy", best, recent)
    is_far = now > before * _ENTROPY_RISE or now < before / _ENTROPY_FALL
    if is_far and abs(now - before) > _LEAST_ENTROPY_CHANGE:
        yield f"the entropy went from {before:.2f} to {now:.2f}"
    before, now = _medians("repeated_share", best, recent)
    if now > before + _SHARE_RISE:
        yield f"repeated text went from {before:.0%} to {now:.0%}"


def _symptoms_in_length(best: Sequence[Line], recent: Sequence[Line]) -> Iterator[str]:
    before, now = _medians("completion_length", best, recent)
    if now > before * _LENGTH_CHANGE or now < before / _LENGTH_CHANGE:
        yield f"the length went from {before:.0f} to {now:.0f} tokens"
    before, now = _medians("truncated_share", best, recent)
    if now > before + _SHARE_RISE:
        yield f"truncated completions went from {before:.0%} to {now:.0%}"


def _medians(key: str, best: Sequence[Line], recent: Sequence[Line]) -> tuple[float, float]:
    """A metric that is not known gives NaN, of which no comparison holds."""

    def median(lines: Sequence[Line]) -> float:
        values = [line[key] for line in lines if line.get(key) is not None]
        return statistics.median(values) if values else math.nan

    return median(best), median(recent)


def _scored(history: Sequence[Line]) -> list[Line]:
    """A step that nothing scored, as when a judge is down, says nothing about the model."""
    return [line for line in history if line.get("reward") is not None]


def _reward(line: Line) -> float:
    reward = comparable_reward(line)
    assert reward is not None  # The line is among the `_scored`.
    return reward


def _level(lines: Sequence[Line]) -> float:
    return statistics.fmean(map(_reward, lines))


def _margin(best: Sequence[Line]) -> float:
    """Half the way down to a step's worst completion. On a solved task that is no way at all, hence the fifth."""
    level = _level(best)
    worst = statistics.fmean(line.get("reward_min", min(level, 0)) for line in best)
    return max((level - worst) / 2, abs(level) / 5)


def _variance(lines: Sequence[Line]) -> float:
    """Of all the completions of these steps: within each step, and between them."""
    within = statistics.fmean(line["reward_std"] ** 2 for line in lines)
    return within + statistics.pvariance([_reward(line) for line in lines])
