"""The rewards that a config can name without a file."""

import json
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from importlib import import_module
from typing import Any, Literal

from pydantic import NonPositiveFloat, PositiveInt

Function = Callable[..., Sequence[float | None]]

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


def regex(pattern: str) -> Function:
    """1 if the pattern is found in the completion, else 0."""
    compiled = re.compile(pattern, re.DOTALL)
    return lambda completions: [float(compiled.search(text) is not None) for text in completions]


def json_schema(schema: dict[str, Any] | bool | None = None) -> Function:
    """1 if the completion is JSON that meets the schema, else 0. Without the option, each row's `schema` counts."""
    if schema is not None:
        validator = _validator(schema)
        return lambda completions: [_is_valid(text, validator) for text in completions]

    def by_row(completions: list[str], schema: list[Any] | None = None) -> list[float | None]:
        own = schema[0] if schema and schema[0] is not None else True
        validator = _validator(json.loads(own) if isinstance(own, str) else own)
        return [_is_valid(text, validator) for text in completions]

    return by_row


def _validator(schema: Any) -> Any:
    import jsonschema
    from referencing import Registry

    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    return kind(schema, registry=Registry())  # Without a registry it would download whatever a `$ref` names.


def _is_valid(text: str, validator: Any) -> float:
    try:
        return float(validator.is_valid(json.loads(text, parse_constant=int)))  # `int` refuses NaN and Infinity.
    except (ValueError, RecursionError, OverflowError):
        return 0.0


def think_format(answer_tags: bool = False) -> Function:
    """1 for `<think>…</think>` and then anything, as in TRL; or then only `<answer>…</answer>`, as in ms-swift."""
    if answer_tags:
        return regex(r"\A<think>(?=.*</answer>\Z).*?</think>\s*<answer>")
    return lambda completions: _trl().think_format_reward(list(map(_as_turn, completions)))


def accuracy(completions: list[str], solution: list[Any]) -> list[float | None]:
    """TRL's check by math-verify, of a boxed or LaTeX answer or one in `<answer>` tags."""
    return _trl().accuracy_reward(*_for_math_verify(completions, solution))


def cosine(
    max_len: PositiveInt,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Function:
    """`accuracy`, scaled so that a right answer is better short and a wrong one long."""
    scaled = _trl().get_cosine_scaled_reward(
        max_len, min_value_wrong, max_value_wrong, min_value_correct, max_value_correct
    )
    return lambda completions, solution, completion_ids: scaled(
        *_for_math_verify(completions, solution), completion_ids
    )


def repetition(
    ngram_size: PositiveInt = 3, max_penalty: NonPositiveFloat = -1.0, unit: Literal["tokens", "words"] = "tokens"
) -> Function:
    penalty = _trl().get_repetition_penalty_reward(ngram_size, max_penalty)
    if unit == "words":
        return lambda completions: penalty([text.lower().split() for text in completions])
    return lambda completion_ids: penalty(completion_ids)


def soft_overlong(max_len: PositiveInt, ramp: PositiveInt | None = None) -> Function:
    """0, falling to -1 over the last `ramp` tokens before `max_len`, which are by default a fifth."""
    penalty = _trl().get_soft_overlong_punishment(max_len, ramp or max(max_len // 5, 1))
    return lambda completion_ids: penalty(completion_ids)


def _trl() -> Any:
    return import_module("trl.rewards")  # It takes seconds, which other rewards are spared.


def _as_turn(text: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text}]


def _for_math_verify(completions: list[str], solutions: list[Any]) -> tuple[list[Any], list[str]]:
    """It reads LaTeX only between delimiters, and would take a bare solution of `3\\sqrt{2}` for 3."""

    def tagged(text: str) -> str | None:
        inner, closed, _ = text.partition("<answer>")[2].partition("</answer>")
        return inner.strip() if closed else None

    def delimited(text: str) -> str:
        return text if re.search(r"\$|\\boxed|\\[(\[]", text) else f"\\boxed{{{text}}}"

    def reference(text: str) -> str:
        is_prose = re.search(r"(?<![\\a-zA-Z{])[a-zA-Z]{3}", text) or not re.search(r"[\\^(\[a-zA-Z]", text)
        return text if is_prose else delimited(text)

    answers = [text if (inner := tagged(text)) is None else delimited(inner) for text in completions]
    return list(map(_as_turn, answers)), [reference(tagged(str(text)) or str(text)) for text in solutions]


def environment(completions: list[str], environment_rewards: list[float | None] | None = None) -> list[float | None]:
    return environment_rewards or [None] * len(completions)


BUILT_IN: dict[str, Function] = {
    "last_number": last_number,
    "exact_match": exact_match,
    "accuracy": accuracy,
    "environment": environment,
}

# These take options, and return the reward. A `max_len` is by default `rollout.max_new_tokens`.
MADE_FROM_OPTIONS: dict[str, Callable[..., Function]] = {
    "format": think_format,
    "regex": regex,
    "json_schema": json_schema,
    "cosine": cosine,
    "repetition": repetition,
    "soft_overlong": soft_overlong,
}

# These ask another model. Each names its class and that of its options, in a module that is imported when it is used.
MODEL_BASED = {"judge": "Judge", "reward_model": "RewardModel"}
