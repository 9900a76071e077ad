"""The jobs that are timed: the same prompts and reward for us and for each peer."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_core.rewards.builtin import last_number

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
LEARNING_RATE = 1e-5


@dataclass(frozen=True)
class Workload:
    prompts_per_step: int
    new_tokens: int
    reward: str


WORKLOADS = {
    "sums": Workload(4, 16, "correct"),
    "long": Workload(2, 96, "varied"),
    "fewshot": Workload(1, 32, "varied"),
}


def correct(completions: list[list[dict[str, str]]], solution: list[str], **_: Any) -> list[float | None]:
    return last_number([completion[0]["content"] for completion in completions], solution)


def varied(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """Differs within every group, even between equal completions, so that nothing is skipped or merged."""
    return [zlib.crc32(f"{index}{completion}".encode()) / 2**32 for index, completion in enumerate(completions)]


def rows(name: str, count: int, gsm8k: Path) -> list[dict[str, Any]]:
    def row(question: str, solution: object) -> dict[str, Any]:
        return {"prompt": [{"role": "user", "content": question}], "solution": str(solution)}

    if name == "sums":
        pairs = [(7 * index % 30 + 1, 11 * index % 29 + 1) for index in range(count)]
        return [row(f"What is {a} + {b}?", a + b) for a, b in pairs]
    problems = [json.loads(line) for line in gsm8k.read_text().splitlines()[: count + 2]]
    worked = "".join(f"Question: {p['question']}\nAnswer: {p['answer']}\n\n" for p in problems[:2])
    return [row(f"{worked}Question: {p['question']}" if name == "fewshot" else p["question"], 0) for p in problems[2:]]
