"""Finding the prompt and the reference answer in the row shapes that other GRPO tools use."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpo_core.data.records import MAX_ROW_CHARACTERS, Record, SpelledFloat, column_name
from grpo_core.data.rows import Message
from grpo_core.errors import InputError

# In each list the first that a row has wins.
PROMPT_COLUMNS = (
    "messages", "prompt", "conversations", "conversation", "query", "question", "problem", "instruction", "input",
)  # fmt: skip
_ANSWER_COLUMNS = ("solution", "ground_truth", "answer", "response", "output", "label")
_RECOGNISED = {*PROMPT_COLUMNS, *_ANSWER_COLUMNS, "system", "history"}
_CONVERSATION_COLUMNS = PROMPT_COLUMNS[:4]
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Example:
    origin: str
    messages: list[Message]  # Never ends with an assistant turn: that would be the answer.
    columns: dict[str, Any]  # The rest of the row, with the reference answer as `solution`.


def to_example(record: Record, *, needs_prompt: bool = True, columns: Mapping[str, str] = {}) -> Example:
    """`columns` gives the row's own name for each of ours."""
    fields = {column_name(key) if column_name(key) in _RECOGNISED else key: v for key, v in record.fields.items()}
    if columns:
        fields = _renamed(fields, columns)
    try:
        messages = _messages(fields)
    except ValueError as error:
        raise InputError(f"{record.origin}: {error}") from None
    last_reply = None
    while messages and messages[-1]["role"] == "assistant":
        last_reply = messages.pop()["content"]
    if needs_prompt and not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise InputError(
            f"{record.origin}: this row has no prompt; its columns are {', '.join(map(str, fields))[:300]}. "
            f"Fill in one of: {', '.join(PROMPT_COLUMNS)}."
        )
    rest = {key: value for key, value in fields.items() if key not in (*_CONVERSATION_COLUMNS, "solution")}
    is_mapped = "solution" in columns and "solution" in fields  # Then no other column stands in for an empty one.
    if (solution := _solution(fields, last_reply)) is not None and (not is_mapped or _is_filled(fields["solution"])):
        rest = {"solution": solution} | rest
    return Example(record.origin, messages, rest)


def find_column(fields: Any, name: str) -> list[Any]:
    """Return the value in a list, or an empty one. Case and spaces do not count, and a dot leads into an object."""
    if not isinstance(fields, dict):
        return []
    if name in fields:
        return [fields[name]]
    values = [value for key, value in fields.items() if column_name(key) == column_name(name)]
    if not values and "." in name:
        outer, _, inner = name.partition(".")
        values = [value for part in find_column(fields, outer) for value in find_column(part, inner)]
    return values[:1]


def _renamed(fields: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    found = {ours: value for ours, theirs in columns.items() for value in find_column(fields, theirs)}
    # A column that has been given another meaning, such as the answer's, must not go on to make the prompt.
    gone = {column_name(columns[ours]) for ours in found} & {*PROMPT_COLUMNS, "system", "history"}
    if ranks := [PROMPT_COLUMNS.index(ours) for ours in found if ours in PROMPT_COLUMNS]:
        gone.update(PROMPT_COLUMNS[: min(ranks)])
    return {key: value for key, value in fields.items() if key not in gone} | found


def _is_filled(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isnan(value)  # pandas writes a missing value as NaN.
    return bool(value.strip()) if isinstance(value, str) else value is not None and value != []


def _messages(fields: dict[str, Any]) -> list[Message]:
    column = next((name for name in PROMPT_COLUMNS if _is_filled(fields.get(name))), None)
    if column is None:
        return []
    prompt = _unquoted_conversation(fields[column])
    if isinstance(prompt, list):
        messages = [message for turn in prompt for message in _turn(turn, column)]
    else:
        text = _text(prompt, column)
        if column == "instruction" and _is_filled(fields.get("input")):
            text += "\n" + _text(fields["input"], "input")
        messages = [*_history(fields.get("history")), {"role": "user", "content": text}]
    if _is_filled(fields.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(fields["system"], "system")})
    return messages


def _unquoted_conversation(prompt: Any) -> Any:
    """A table's cell can hold a conversation only as JSON text."""
    if isinstance(prompt, str) and prompt.startswith("[") and ('"role"' in prompt or '"from"' in prompt):
        try:
            return json.loads(prompt)
        except (ValueError, RecursionError):
            pass
    return prompt


def _turn(turn: Any, column: str) -> list[Message]:
    match turn:
        case {"role": str(role), "content": content}:
            extras = {key: value for key, value in turn.items() if value is not None}
            text = "" if content is None else _text(content, column)
            return [extras | {"role": _ROLES.get(role.lower(), role.lower()), "content": text}]
        case {"from": str(role), "value": content}:
            return _turn({"role": role, "content": content}, column)
        case {"human": question}:
            return _history([[question, turn.get("assistant")]])
    raise ValueError(f"each turn in '{column}' needs a role and a content, and one is {str(turn)[:80]}.")


def _history(pairs: Any) -> list[Message]:
    if not _is_filled(pairs):
        return []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("'history' must be a list of [question, reply] pairs. Correct or rename the column.")
    return [
        {"role": role, "content": _text(content, "history")}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
        if content is not None
    ]


def _text(value: Any, column: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        value = "".join(part["text"] for part in value)
    if isinstance(value, dict | list | bytes):
        raise ValueError(f"'{column}' must be text, and holds {str(value)[:80]}. Only text prompts can be trained on.")
    text = value.text if isinstance(value, SpelledFloat) else str(value)
    if len(text) > MAX_ROW_CHARACTERS:  # A file of lines has been refused already, and others have not.
        raise ValueError(f"'{column}' is over {MAX_ROW_CHARACTERS:,} characters. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"'{column}' holds half of a Unicode character. Remove the stray \\ud... escape.") from None
    return text


def _solution(fields: dict[str, Any], last_reply: str | None) -> Any:
    nested = [
        fields[key].get("ground_truth") for key in ("reward_model", "reward_spec") if isinstance(fields.get(key), dict)
    ]
    candidates = [fields.get("solution"), *nested, *map(fields.get, _ANSWER_COLUMNS[1:]), last_reply]
    answer = next(filter(_is_filled, candidates), None)
    if answer is None or isinstance(answer, dict | list):
        return answer
    text = answer.text if isinstance(answer, SpelledFloat) else str(answer)
    _, marker, final = text.rpartition("####")  # GSM8K shows its working, then this marker and the number.
    is_gsm8k = marker and answer is fields.get("answer") and "\n" not in final.strip()
    return final.strip() if is_gsm8k else text
