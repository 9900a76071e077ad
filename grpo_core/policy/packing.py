"""Cutting a step into micro-batches, and laying one out as `[prompt][branch 1]...[branch G]` without padding."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from grpo_core.objective import Sample
from grpo_core.policy.backends import Segment
from grpo_core.rollout.engine import Completion

MicroBatch = list[Sample]

# Under ZeRO every pass is a collective, so a rank with nothing left to do runs this.
FILLER = Sample((0,), Completion([0], [0.0], chosen=[False], truncated=False), advantage=0.0, weight=0.0)


def cut(samples: Sequence[Sample], budget: int, workers: int, *, packed: bool) -> list[MicroBatch]:
    """Cut into as few micro-batches as the budget allows, equally many for each worker, the largest as small as can be.

    A group that is split repeats its prompt. A sample over the budget gets a micro-batch to itself.
    """
    count = -(-len(_fill(samples, budget, packed)) // workers) * workers
    capacity = bisect.bisect_left(range(budget), True, key=lambda size: len(_fill(samples, size, packed)) <= count)
    batches = _fill(samples, capacity, packed)
    return batches + [[FILLER] for _ in range(count - len(batches))]


def _fill(samples: Sequence[Sample], capacity: int, packed: bool) -> list[MicroBatch]:
    batches: list[MicroBatch] = []
    size = 0
    for sample in samples:
        if batches and (size := _size_with(batches[-1], size, sample, packed)) <= capacity:
            batches[-1].append(sample)
        else:
            batches.append([sample])
            size = _size_with([], 0, sample, packed)
    return batches


def _size_with(batch: MicroBatch, size: int, sample: Sample, packed: bool) -> int:
    """Return how many positions a pass computes if `sample` joins `batch`, which has `size` of them."""
    prompt, completion = len(sample.prompt_ids) - 1, len(sample.completion.token_ids)
    if not packed:
        return max(size // max(len(batch), 1), prompt + completion) * (len(batch) + 1)
    return size + completion + (0 if batch and batch[-1].prompt_ids == sample.prompt_ids else prompt)


def size_of(batch: MicroBatch, *, packed: bool) -> int:
    size = 0
    for index, sample in enumerate(batch):
        size = _size_with(batch[:index], size, sample, packed)
    return size


@dataclass
class PackedSequence:
    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    predictors: list[int] = field(default_factory=list)  # For each completion token, the place that predicts it.
    targets: list[int] = field(default_factory=list)

    def add(self, token_ids: Sequence[int], first_position: int, prompt: int | None = None) -> None:
        self.token_ids += token_ids
        self.positions += range(first_position, first_position + len(token_ids))
        self.segments.append(Segment(len(token_ids), prompt))


def pack(batch: MicroBatch, multiple_of: int = 1) -> PackedSequence:
    """Each branch starts with the prompt's last token, at that token's position, so every place has one target."""
    sequence = PackedSequence()
    for prompt_ids, group in itertools.groupby(batch, key=lambda sample: sample.prompt_ids):
        *shared, last = prompt_ids
        prompt = len(sequence.segments) if shared else None
        if shared:
            sequence.add(shared, 0)
        for sample in group:
            completion, start = sample.completion.token_ids, len(sequence.token_ids)
            sequence.predictors += range(start, start + len(completion))
            sequence.targets += completion
            sequence.add([last, *completion[:-1]], len(shared), prompt)
    if padding := -len(sequence.token_ids) % multiple_of:
        sequence.add([0] * padding, 0)
    return sequence
