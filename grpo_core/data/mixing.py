"""How many times each row of a source is taken, given the sources' `rows` and `weight`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from grpo_core.config import Source


def mix(
    sources: Sequence[Source], prompts: Callable[[Source], Iterator[str]], is_held_out: Callable[[str], bool]
) -> list[Iterable[int]]:
    """Return a count for each row of each source. `prompts` yields a source's prompt ids, in a pass of its own.

    The rows that are taken once more than the rest are those of the lowest hash, so growing data changes few of them.
    Weighted sources together keep the number of training rows that they have. No held-out row is repeated.
    """
    is_weighted = any(source.weight for source in sources)
    found = {
        index: np.fromiter(((int(p[6:14], 16), is_held_out(p)) for p in prompts(source)), [("key", "u4"), ("out", "?")])
        for index, source in enumerate(sources)
        if source.rows or is_weighted
    }
    sharing = {index: rows for index, rows in found.items() if not sources[index].rows and not rows["out"].all()}
    total_rows = sum(int((~rows["out"]).sum()) for rows in sharing.values())
    total_weight = sum(sources[index].weight or 1 for index in sharing)

    counts: list[Iterable[int]] = [itertools.repeat(1) for _ in sources]
    for index, rows in found.items():
        source, is_trained = sources[index], ~rows["out"]
        if source.rows and len(rows):
            copies = _spread(rows["key"], source.rows)
            counts[index] = np.where(is_trained, copies, copies.clip(max=1)).tolist()
        elif index in sharing:
            copies, share = np.ones(len(rows), int), (source.weight or 1) / total_weight
            copies[is_trained] = _spread(rows["key"][is_trained], max(round(total_rows * share), 1))
            counts[index] = copies.tolist()
    return counts


def _spread(keys: np.ndarray, total: int) -> np.ndarray:
    copies = np.full(len(keys), total // len(keys))
    copies[np.argsort(keys, kind="stable")[: total % len(keys)]] += 1
    return copies
