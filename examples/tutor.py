"""An environment that keeps state: one `Tutor` is made for each episode, from the columns that it names."""

from grpo_core.rewards.builtin import find_last_number


class Tutor:
    """A right answer earns 1, and half as much after each hint."""

    def __init__(self, solution: str) -> None:
        self.solution, self.worth = int(solution), 1.0

    def step(self, messages: list[dict[str, str]]) -> tuple[str | None, float]:
        answer = find_last_number(messages[-1]["content"])
        if answer == self.solution:
            return None, self.worth
        self.worth /= 2
        hint = "no number" if answer is None else "too low" if answer < self.solution else "too high"
        return f"That is {hint}. {messages[0]['content']}", 0.0
