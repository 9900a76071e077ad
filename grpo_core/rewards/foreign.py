"""Reward functions that were written for verl or TRL, called as those would call them."""

import asyncio
import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any


def from_verl(compute_score: Callable[..., Any], keywords: Collection[str] | None) -> Callable[..., Any]:
    """verl scores one completion at a time, and takes a number or a dict with a `score`."""

    def reward(
        completions: list[str],
        solution: list[Any] | None = None,
        reward_model: list[Any] | None = None,
        data_source: list[Any] | None = None,
        extra_info: list[Any] | None = None,
    ) -> Any:
        def ask(index: int) -> Any:
            truth, model, source, extra = (c and c[index] for c in (solution, reward_model, data_source, extra_info))
            if isinstance(model, dict):  # As it is stored, where `solution` is always text.
                truth = model.get("ground_truth", truth)
            given = {"data_source": source, "solution_str": completions[index], "ground_truth": truth}
            given["extra_info"] = extra or {}
            return compute_score(**{key: v for key, v in given.items() if keywords is None or key in keywords})

        replies = [ask(index) for index in range(len(completions))]

        async def awaited() -> list[Any]:
            return list(map(_score, await asyncio.gather(*replies)))

        return awaited() if inspect.isawaitable(replies[0]) else list(map(_score, replies))

    return reward


def _score(reply: Any) -> Any:
    return reply["score"] if isinstance(reply, dict) else reply


def with_trl_loggers(function: Callable[..., Any], needs: Collection[str]) -> Callable[..., Any]:
    """TRL hands a reward two functions to log with. One that cannot do without them gets two that do nothing."""
    return partial(function, **{name: lambda *_, **__: None for name in ("log_extra", "log_metric") if name in needs})
