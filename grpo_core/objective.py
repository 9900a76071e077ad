"""Advantages, token weights and the loss, as pure functions.

A step's loss is the sum over its tokens of `weight * token_loss`. The weights are fixed for the whole step before it
is cut into micro-batches, so no cut, and no number of processes, changes the gradient.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from grpo_core.config import Config, TrainSettings
from grpo_core.rollout.engine import Completion

_DEVIATION_FLOOR = 1e-4


@dataclass(frozen=True)
class Sample:
    prompt_ids: tuple[int, ...]
    completion: Completion
    advantage: float
    weight: float  # Of each token that the policy chose.


@dataclass(frozen=True)
class TokenLosses:
    loss: Tensor
    kl: Tensor
    clipped: Tensor


def weigh(
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[Completion]],
    rewards: Sequence[Sequence[float | None]],
    config: Config,
) -> list[Sample]:
    """Give each completion of a step its advantage and its weight. All three arguments are by group."""
    train, rollout = config.train, config.rollout
    members = [(tuple(prompt), member) for prompt, group in zip(prompts, completions, strict=True) for member in group]
    lengths = [0 if train.mask_truncated and member.truncated else member.chosen_count for _, member in members]
    weights = token_weights(lengths, train.loss, rollout.max_new_tokens, train.bnpo_block or rollout.group_size)
    flat_advantages = [advantage for group in advantages(rewards, train.scale_rewards) for advantage in group]
    return [
        Sample(prompt, member, advantage, weight)
        for (prompt, member), advantage, weight in zip(members, flat_advantages, weights, strict=True)
    ]


def advantages(
    rewards: Sequence[Sequence[float | None]], scale: Literal["group", "batch", "none"]
) -> list[list[float]]:
    """Centre each group's rewards (Shao et al. 2024, arXiv:2402.03300). None is left out, and gets no advantage."""
    scored = [[reward for reward in group if reward is not None] for group in rewards]
    batch_deviation = _deviation([reward for group in scored for reward in group])
    result = []
    for group, known in zip(rewards, scored, strict=True):
        # Rewards that differ only by rounding, as 0.1 + 0.2 and 0.3 do, are no signal.
        if not known or math.isclose(min(known), max(known), rel_tol=1e-12, abs_tol=1e-15):
            result.append([0.0] * len(group))
            continue
        deviation = _deviation(known) if scale == "group" else batch_deviation
        mean, divisor = statistics.fmean(known), 1.0 if scale == "none" else deviation + _DEVIATION_FLOOR
        result.append([0.0 if reward is None else (reward - mean) / divisor for reward in group])
    return result


def _deviation(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0


def token_weights(
    lengths: Sequence[int], loss: Literal["grpo", "bnpo", "dr_grpo", "dapo"], max_new_tokens: int, bnpo_block: int
) -> list[float]:
    """Return each completion's weight per token, given how many of its tokens are trained on."""
    count = len(lengths)
    match loss:
        case "grpo":  # The mean of each completion's token mean (Shao et al. 2024, arXiv:2402.03300).
            divisors = [length * count for length in lengths]
        case "dapo":  # The mean over all tokens of the step (Yu et al. 2025, arXiv:2503.14476).
            divisors = [sum(lengths)] * count
        case "dr_grpo":  # A constant, so that length earns nothing (Liu et al. 2025, arXiv:2503.20783).
            divisors = [max_new_tokens * count] * count
        case "bnpo":  # The mean of each block's token mean. In TRL and ms-swift a block is a micro-batch.
            blocks = [sum(lengths[start : start + bnpo_block]) for start in range(0, count, bnpo_block)]
            divisors = [blocks[index // bnpo_block] * len(blocks) for index in range(count)]
    return [1 / divisor if length else 0.0 for length, divisor in zip(lengths, divisors, strict=True)]


def gives_gradient(sample: Sample, train: TrainSettings) -> bool:
    return sample.weight > 0 and (sample.advantage != 0 or train.beta > 0)


def merge_duplicates(samples: Sequence[Sample]) -> list[Sample]:
    """The loss is linear in the weight, so equal samples of a prompt are computed once with their weights added."""
    merged: dict[object, Sample] = {}
    for sample in samples:
        key = (sample.prompt_ids, tuple(sample.completion.token_ids), tuple(sample.completion.chosen), sample.advantage)
        merged[key] = replace(sample, weight=sample.weight + merged[key].weight) if key in merged else sample
    return list(merged.values())


def token_losses(
    logprobs: Tensor, old_logprobs: Tensor, reference_logprobs: Tensor | None, advantage: Tensor, train: TrainSettings
) -> TokenLosses:
    """PPO's clipped surrogate (Schulman et al. 2017, arXiv:1707.06347) and the KL penalty. Tensors are `[tokens]`."""
    ratio = (logprobs - old_logprobs).exp()
    free = ratio * advantage
    bounded = ratio.clamp(1 - train.epsilon, 1 + (train.epsilon_high or train.epsilon)) * advantage
    kl = torch.zeros_like(logprobs)
    if reference_logprobs is not None:
        difference = reference_logprobs - logprobs
        kl = difference.expm1() - difference
        if train.kl_bias_correction:  # An unbiased gradient of the reverse KL (DeepSeek-V3.2, arXiv:2512.02556).
            kl = kl * ratio
    return TokenLosses(train.beta * kl - torch.minimum(free, bounded), kl.detach(), bounded < free)


def importance_weights(old_logprobs: Tensor, sampled_logprobs: Tensor, cap: float) -> Tensor:
    """Truncated importance sampling (Ionides 2008), for an engine that rounds differently or is a step behind."""
    return (old_logprobs - sampled_logprobs).exp().clamp(max=cap)


def learning_rate(step: int, steps: int, train: TrainSettings) -> float:
    """Return the rate of `step`, counted from 1. Neither the first step nor the last is spent at a rate of zero."""
    warmup = max(train.warmup_steps, math.ceil(train.warmup_ratio * steps))
    if step <= warmup:
        return train.learning_rate * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    decay = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return train.learning_rate * decay[train.schedule]
