"""Rewards for a model that speaks noise."""

import os
import time
from pathlib import Path

from grpo_core.utils.files import append_lines


def low_ids(completion_ids):
    """Varies within a group, depends on the sample alone, and can be learned."""
    return [1 - sum(ids) / len(ids) / 72 for ids in completion_ids]


def low_ids_of_odd_sums(completion_ids, solution):
    return low_ids(completion_ids) if int(solution[0]) % 2 else constant(completion_ids)


def mostly_solved(completion_ids, solution, trainer_state, ruined_after=1000):
    """Full marks, but for a low score with signal where `solution` is "hard". A ruined model gets neither."""
    if trainer_state.global_step >= ruined_after:
        return [0.0] * len(solution)
    return [reward / 10 if solution[0] == "hard" else 1.0 for reward in low_ids(completion_ids)]


def constant(completions):
    return [0.1] * len(completions)


def low_ids_counted(completion_ids):
    if "SCORED" in os.environ:
        append_lines(Path(os.environ["SCORED"]), [{"rank": os.environ["RANK"], "samples": len(completion_ids)}])
    return low_ids(completion_ids)


def low_ids_on_record(completion_ids, prompts, trainer_state):
    """Notes each group in $CUES/scored.jsonl, and then waits at step N while $CUES/hold-N exists."""
    cues, step = Path(os.environ["CUES"]), trainer_state.global_step + 1
    if "GROUP_RANK" in os.environ:  # In a real rank, and not in planning's trial.
        group = {"step": step, "prompt": prompts[0], "ids": completion_ids, "rank": os.environ["RANK"]}
        append_lines(cues / "scored.jsonl", [group])
    while (cues / f"hold-{step}").exists():
        time.sleep(0.05)
    return low_ids(completion_ids)


def digits(completions):
    return [sum(map(str.isdigit, completion)) / 12 for completion in completions]


def digits_on_cue(completions, trainer_state):
    """At step N it fails while the file $CUES/fail-N exists, and waits while $CUES/hold-N does.

    With $CUES/vary-N its scores differ a little within every group, even if the model has nothing left to learn.
    """
    cues, step = Path(os.environ["CUES"]), trainer_state.global_step + 1
    if (cues / f"fail-{step}").exists():
        raise KeyError("the <b>marked</b> fault")
    while (cues / f"hold-{step}").exists():
        time.sleep(0.05)
    spread = 1e-3 if (cues / f"vary-{step}").exists() else 0
    return [score + spread * (index % 2) for index, score in enumerate(digits(completions))]


def low_ids_with_extras(completion_ids, solution, log_metric):
    """Gives the scores of `low_ids`. Only some groups, and so perhaps only some ranks, report `odd_sum`."""
    log_metric("first_id", completion_ids[0][0])
    if int(solution[0]) % 2:
        log_metric("odd_sum", int(solution[0]))
    scores = low_ids(completion_ids)
    return [{"score": score, "length": len(ids)} for score, ids in zip(scores, completion_ids, strict=True)]


def low_ids_with_slumps(completion_ids, trainer_state, steps=()):
    """Stands in for a collapse: at these steps it gives a hundredth of `low_ids`, which still has a signal."""
    scale = 0.01 if trainer_state.global_step + 1 in steps else 1
    return [scale * reward for reward in low_ids(completion_ids)]
