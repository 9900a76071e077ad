"""Templating, tokenizing and splitting, one row at a time so that memory does not grow with the data."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from grpo_core import progress
from grpo_core.config import DataSettings, Source
from grpo_core.data.readers import read_source
from grpo_core.data.rows import Message, Row, Split
from grpo_core.data.shapes import PROMPT_COLUMNS, Example, to_example
from grpo_core.errors import InputError, first_line
from grpo_core.files import json_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class DataSummary(BaseModel):
    hash: str  # Of the prepared rows, so it also changes with the tokenizer, the template and the split.
    eval_hash: str
    train_rows: int
    eval_rows: int
    overlong_rows: int
    shared_rows: int
    longest_prompt: int
    largest_token_id: int
    columns: list[str]
    set_rows: dict[str, int] = {}


def prompt_id(messages: list[Message]) -> str:
    """Hash what is asked. System messages and spacing are left out, so rewording those moves no row."""
    turns = [(turn["role"], " ".join(turn["content"].split())) for turn in messages if turn["role"] != "system"]
    return hashlib.sha256(json.dumps(turns).encode()).hexdigest()[:16]


def encode_prompt(prompt: list[Message] | str, tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    if isinstance(prompt, str) or not tokenizer.chat_template:
        return tokenizer.encode(prompt if isinstance(prompt, str) else _plain_text(prompt), verbose=False)
    text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    # A template writes its own special tokens. Adding them again would start the prompt with two.
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _plain_text(messages: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages)


class Preparation:
    """One pass over the data. `required_columns` maps each column that every row needs to the reward that needs it."""

    def __init__(
        self,
        settings: DataSettings,
        tokenizer: "PreTrainedTokenizerBase",
        required_columns: Mapping[str, str] = {},
        sets: Mapping[str, Sequence[Source]] = {},
    ) -> None:
        self._settings, self._tokenizer, self._required_columns = settings, tokenizer, required_columns
        self._sets = sets
        self._trained: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._shortest_dropped: tuple[int, str] | None = None

    def rows(self) -> Iterator[tuple[Split, Row]]:
        progress.phase("read")
        settings = self._settings
        for row in self._read(settings.train, "train"):
            if not settings.eval and int(row.prompt_id, 16) < settings.holdout * 16**16:
                yield "eval", row
            else:
                if settings.eval or self._sets:
                    self._trained.add(row.prompt_id)
                yield "train", row
        for row in self._read(settings.eval, "test"):
            if row.prompt_id in self._trained:
                self._counts["shared"] += 1
            else:
                yield "eval", row
        if dropped := self._counts["overlong"]:
            progress.notice(f"{dropped:,} rows were dropped: their prompts are over data.max_prompt_tokens.")
        if shared := self._counts["shared"]:
            progress.notice(f"{shared:,} evaluation rows are also training rows, and are kept out of evaluation.")

    def write(self, folder: Path) -> DataSummary:
        folder.mkdir(parents=True, exist_ok=True)
        hashes = {"train": hashlib.sha256(), "eval": hashlib.sha256()}
        columns: set[str] = set()
        longest = largest_id = 0
        with (folder / "train.jsonl").open("wb") as train, (folder / "eval.jsonl").open("wb") as held_out:
            for split, row in self.rows():
                (train if split == "train" else held_out).write(json_line(vars(row)))
                hashes[split].update(json_line([row.token_ids, sorted(row.columns.items())]))
                self._counts[split] += 1
                columns.update(row.columns)
                longest, largest_id = max(longest, len(row.token_ids)), max(largest_id, *row.token_ids)
        self._check_rows_are_left()
        set_rows = {name: self._write_set(name, folder, columns) for name in self._sets}
        return DataSummary(
            hash=hashlib.sha256(hashes["train"].digest() + hashes["eval"].digest()).hexdigest(),
            eval_hash=hashes["eval"].hexdigest(),
            train_rows=self._counts["train"],
            eval_rows=self._counts["eval"],
            overlong_rows=self._counts["overlong"],
            shared_rows=self._counts["shared"],
            longest_prompt=longest,
            largest_token_id=largest_id,
            columns=sorted(columns),
            set_rows=set_rows,
        )

    def _write_set(self, name: str, folder: Path, columns: set[str]) -> int:
        """A further set is no part of the data's hash: it may change under a run that is resumed."""
        kept = shared = 0
        overlong = self._counts["overlong"]
        with (folder / f"set-{name}.jsonl").open("wb") as file:
            for row in self._read(self._sets[name], "test"):
                if row.prompt_id in self._trained:
                    shared += 1
                else:
                    kept += 1
                    columns.update(row.columns)
                    file.write(json_line(vars(row)))
        overlong, self._counts["overlong"] = self._counts["overlong"] - overlong, overlong
        left_out = f"{shared:,} rows are also training rows, and {overlong:,} are over data.max_prompt_tokens"
        if not kept:
            raise InputError(f"evaluation.sets.{name} has no row left: {left_out}. Give it other rows.")
        if shared or overlong:
            progress.notice(f"Of evaluation.sets.{name}, {left_out}. They are kept out.")
        return kept

    def _read(self, sources: Sequence[Source], default_split: str) -> Iterator[Row]:
        limit = self._settings.max_prompt_tokens
        for source in sources:
            empty = True
            for record in read_source(source, default_split, PROMPT_COLUMNS):
                empty = False
                row = self._tokenize(to_example(record))
                check_columns(row, self._required_columns)
                length = len(row.token_ids)
                if length <= limit:
                    yield row
                elif self._settings.overlong == "error":
                    raise InputError(
                        f"{row.origin}: the prompt has {length} tokens, and data.max_prompt_tokens is {limit}. "
                        "Raise the limit, or set data.overlong=drop."
                    )
                else:
                    self._counts["overlong"] += 1
                    self._shortest_dropped = min(self._shortest_dropped or (length, row.origin), (length, row.origin))
            if empty:
                raise InputError(f"{source.path} holds no rows. Add some, or take it out of the config.")

    def _tokenize(self, example: Example) -> Row:
        messages = example.messages
        if self._settings.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._settings.system}, *messages]
        is_chat = self._settings.chat_template and self._tokenizer.chat_template
        prompt = messages if is_chat else _plain_text(messages)
        try:
            token_ids = encode_prompt(prompt, self._tokenizer)
        except Exception as error:
            raise InputError(
                f"{example.origin}: the model's chat template refuses this row ({first_line(error)}). "
                "Correct its turns, or data.system."
            ) from None
        if not token_ids:
            raise InputError(f"{example.origin}: the prompt gives no tokens. Check the model's tokenizer files.")
        return Row(prompt_id(messages), example.origin, prompt, token_ids, example.columns)

    def _check_rows_are_left(self) -> None:
        if self._counts["train"]:
            return
        if self._shortest_dropped:
            length, origin = self._shortest_dropped
            raise InputError(
                f"No training row is left: the shortest dropped prompt, {origin}, has {length} tokens. "
                f"Raise data.max_prompt_tokens, which is {self._settings.max_prompt_tokens}."
            )
        raise InputError("No training row is left: all of them are held out. Lower data.holdout, or add rows.")


def check_columns(row: Row, required_columns: Mapping[str, str]) -> None:
    for column, reward in required_columns.items():
        if row.columns.get(column) is None:
            raise InputError(
                f"{row.origin}: the reward {reward} needs the column '{column}', and this row has no value for it "
                f"(it has: {', '.join(row.columns) or 'only a prompt'}). Add the value, or choose another reward."
            )
