"""A line of `make gpu-check`."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    verdict: Literal["ok", "FAILED", "absent", "figure"]
    text: str


def judged(passed: bool, text: str) -> Finding:
    return Finding("ok" if passed else "FAILED", text)
