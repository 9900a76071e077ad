"""What in a run's metrics should worry whoever looks after it."""

import functools
import statistics
from typing import Any

from grpo_core.storage.run_logs import comparable_reward

_LONGEST_BARE_ANSWER = 20  # Tokens. A yes, a letter or a number, also in tags, has to repeat within a group.


def warning_signs(steps: list[dict[str, Any]]) -> list[str]:
    """Return a sentence for each. The last quarter of the run counts: that is what the next night begins with."""
    if not steps:
        return []
    quarter = max(len(steps) // 4, 1)
    early = steps[:quarter]
    late = steps[-quarter:]
    when = f"In the last {len(late):,} steps" if len(late) > 1 else "In the last step"
    mean = functools.partial(_mean, late)

    signs = []
    if not mean("groups_with_signal") and not mean("teacher_kl"):
        signs.append(
            f"No signal. {when}, every group's completions scored alike, so nothing was learned. "
            "The prompts are too easy or too hard, or the reward does not fit: try it with grpo score."
        )
    if mean("truncated_share") > 0.5:
        signs.append(
            f"Mostly truncated. {when}, {mean('truncated_share'):.0%} of the completions were cut off. "
            "Raise rollout.max_new_tokens, unless that is meant."
        )
    if _have_collapsed(early, late):
        signs.append(
            f"Collapsed samples. {when}, {mean('duplicate_share'):.0%} of the completions repeated another of their "
            "group, and the reward has not risen. Raise rollout.temperature or train.beta, or lower "
            "train.learning_rate."
        )
    failed = mean("tool_malformed") + mean("tool_errors") + mean("tool_timeouts")
    if failed > mean("tool_calls") / 2:
        signs.append(f"Failing tools. {when}, {failed / mean('tool_calls'):.0%} of the calls were malformed or failed.")
    skipped = sum(step.get("skipped_updates", 0) for step in steps)
    if skipped:
        signs.append(f"Skipped updates. The gradient was not finite {skipped:,} times.")
    return signs


def _have_collapsed(early: list[dict[str, Any]], late: list[dict[str, Any]]) -> bool:
    """Repeats alone prove nothing: a task with few answers has them from the start, or gains them as it is learned."""
    repeats = _mean(late, "duplicate_share")
    has_room_to_differ = _mean(late, "completion_length") > _LONGEST_BARE_ANSWER
    are_many = repeats > 0.4  # Groups of two cannot pass a half.
    are_new = repeats > 2 * _mean(early, "duplicate_share")
    has_learned = _mean_reward(late) > _mean_reward(early)
    return has_room_to_differ and are_many and are_new and not has_learned


def _mean_reward(steps: list[dict[str, Any]]) -> float:
    return statistics.fmean(comparable_reward(step) or 0 for step in steps)


def _mean(steps: list[dict[str, Any]], key: str) -> float:
    return statistics.fmean(step.get(key) or 0 for step in steps)
