"""The one interface that every rollout engine has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Sampling:
    """All that decides a sample. The model's own generation config gives stop tokens and nothing else."""

    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0  # 0 takes the likeliest token.
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    seed: int


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # With the stop token, if it came.
    logprobs: list[float]  # After temperature, as the trainer computes them. vLLM's are also after top-k and top-p.
    chosen: list[bool]  # Whether the policy chose each token. Only those are trained on.
    truncated: bool

    @classmethod
    def sampled(cls, token_ids: list[int], logprobs: list[float], sampling: Sampling) -> "Completion":
        """One whose every token the policy chose."""
        truncated = not token_ids or token_ids[-1] not in sampling.stop_ids
        return cls(token_ids, logprobs, [True] * len(token_ids), truncated)

    @property
    def chosen_count(self) -> int:
        return sum(self.chosen)


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Answer each request, in order, with the current weights. Every rank calls it, even with no requests."""
