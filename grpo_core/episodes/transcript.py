"""What an episode leaves for rewards and logs. Training takes its tokens, and none of this text."""

from collections import Counter
from dataclasses import dataclass, field

from grpo_core.data.rows import Message


@dataclass
class Transcript:
    turns: list[Message] = field(default_factory=list)  # All that follows the prompt. The last is the assistant's.
    last_ids: list[int] = field(default_factory=list)  # Of the last turn.
    reward: float | None = None  # The sum of what the environment gave.
    counts: Counter[str] = field(default_factory=Counter)  # Of the assistant's `turns`, and of `COUNTED`.


COUNTED = ("full_contexts", "tool_calls", "tool_malformed", "tool_errors", "tool_timeouts")
