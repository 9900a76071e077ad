"""The rewards that a config can name without a file."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

# A minus counts only where it cannot be a dash or a subtraction. A comma groups digits only in threes.
_NUMBER = re.compile(
    r"(?:(?<![\w)])(?P<minus>[-\u2212])[$€£]?)?(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
)
_WITH_EXPONENT = re.compile(r"[-+]?\d+(?:\.\d+)?[eE][-+]?\d{1,3}")
_DIGITS_AND_SEPARATORS = re.compile(r"[-\u2212]?\d[\d.,\s]*")


def find_last_number(text: str) -> Decimal | None:
    matches = list(_NUMBER.finditer(text))
    if not matches:
        return None
    return Decimal(("-" if matches[-1]["minus"] else "") + matches[-1]["digits"].replace(",", ""))


def _expected_number(solution: str) -> Decimal | None:
    if _WITH_EXPONENT.fullmatch(solution):  # As spreadsheets and Python write a small or a large number.
        return Decimal(solution)
    if _DIGITS_AND_SEPARATORS.fullmatch(solution) and len(_NUMBER.findall(solution)) > 1:
        return None  # 2,5 or 1 200 is one number in some countries, and its last part is the answer in none.
    return find_last_number(solution)


def last_number(completions: list[str], solution: list[Any]) -> list[float | None]:
    """1 if the completion's last number equals the solution's, else 0. None if the solution is no clear number."""
    expected = [_expected_number(str(answer).strip()) for answer in solution]
    return [
        None if number is None else float(find_last_number(completion) == number)
        for completion, number in zip(completions, expected, strict=True)
    ]


def exact_match(completions: list[str], solution: list[Any]) -> list[float | None]:
    """1 if the completion is the solution, but for space at either end, else 0."""
    return [float(text.strip() == str(answer).strip()) for text, answer in zip(completions, solution, strict=True)]


BUILT_IN: dict[str, Callable[..., list[float | None]]] = {"last_number": last_number, "exact_match": exact_match}
