"""Reading and mending `metrics.jsonl` and `completions.jsonl`, which are appended to and so can be found cut."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from grpo_core.utils.files import parse_line, publish


def record_of_step(line: bytes) -> dict[str, Any] | None:
    """Return the line's record, or None if it is cut or damaged."""
    record = parse_line(line)
    if isinstance(record, dict) and isinstance(record.get("step"), int):
        return record
    return None


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records that are whole. `trim_log` is what tells the user of the others."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(record_of_step, file))


def comparable_reward(metrics: Mapping[str, Any]) -> float | None:
    """Return a step's mean reward as it would be if no prompt had been skipped or replaced for how it scores.

    A curriculum skips solved prompts, which looks like a fall. Dynamic sampling replaces failed ones, which hides one.
    """
    rewards = (metrics.get(key) for key in ("reward_with_skipped", "reward_before_replacing", "reward"))
    return next((reward for reward in rewards if reward is not None), None)


def trim_log(path: Path, step: int, aside: Path, tick: Callable[[], None]) -> None:
    """Leave only the whole records up to `step`. If more than its end has to go, the log is first copied to `aside`."""
    kept_bytes = 0
    end_of_last_kept = 0
    with path.open("rb") as file:
        for line in file:
            if _is_kept(line, step):
                kept_bytes += len(line)
                end_of_last_kept = file.tell()
            tick()
    if kept_bytes < end_of_last_kept:
        _rewrite(path, step, aside, tick)
    elif kept_bytes < path.stat().st_size:
        os.truncate(path, kept_bytes)


def _is_kept(line: bytes, step: int) -> bool:
    record = record_of_step(line)
    return record is not None and record["step"] <= step


def _rewrite(path: Path, step: int, aside: Path, tick: Callable[[], None]) -> None:
    aside.parent.mkdir(exist_ok=True)
    shutil.copyfile(path, aside)
    draft = path.with_name(f".{path.name}.draft")
    with path.open("rb") as damaged, draft.open("wb") as mended:
        for line in damaged:
            if _is_kept(line, step):
                mended.write(line)
            tick()
    publish(draft, path)
