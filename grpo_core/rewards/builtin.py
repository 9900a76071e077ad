"""The rewards that a config can name without a file."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

# A minus counts only where it cannot be a dash or a subtraction. A comma groups digits only in threes.
_NUMBER = re.compile(
    r"(?:(?<![\w)])(?P<minus>[-\u2212])[$€£]?)?(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def find_last_number(text: str) -> Decimal | None:
    matches = list(_NUMBER.finditer(text))
    if not matches:
        return None
    return Decimal(("-" if matches[-1]["minus"] else "") + matches[-1]["digits"].replace(",", ""))


def last_number(completions: list[str], solution: list[Any]) -> list[float | None]:
    """1 if the completion's last number equals the solution's, else 0. None if the solution holds no number."""
    expected = [find_last_number(str(answer)) for answer in solution]
    return [
        None if number is None else float(find_last_number(completion) == number)
        for completion, number in zip(completions, expected, strict=True)
    ]


def exact_match(completions: list[str], solution: list[Any]) -> list[float | None]:
    """1 if the completion is the solution, but for space at either end, else 0."""
    return [float(text.strip() == str(answer).strip()) for text, answer in zip(completions, solution, strict=True)]


BUILT_IN: dict[str, Callable[..., list[float | None]]] = {"last_number": last_number, "exact_match": exact_match}
