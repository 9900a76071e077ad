"""Trying the rewards with no model and no run: on a few rows in planning, and on a file of completions."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

from grpo_core.config import Config
from grpo_core.data.readers import Record, read_file
from grpo_core.data.rows import Row
from grpo_core.data.shapes import to_example
from grpo_core.errors import InputError, RewardError
from grpo_core.rewards.builtin import MODEL_BASED
from grpo_core.rewards.loading import Reward, check_columns_exist, check_row, load_rewards
from grpo_core.rewards.scoring import Answers, RewardCrashed, Scorer, TrainerState

_WRONG_ANSWER = "I cannot say."
_WAYS_TO_ANSWER = ("{}", "The answer is \\boxed{{{}}}.", "#### {}", "<think>\nSo.\n</think>\n<answer>{}</answer>")
_FOR_THE_ANSWER = {"solution", "ground_truth", "answer", "reward_model"}
_AS_IN_A_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
_TEXT_AS_MESSAGES = re.compile("string indices must be|'str' object has no attribute")


@dataclass
class Trial:
    """Each reward scores each row's reference answer, said in several ways, beside wrong ones."""

    columns: Sequence[str]
    encode: Callable[[str], list[int]]
    state: TrainerState
    group_size: int  # A reward may count on it.
    notes: list[str] = field(default_factory=list)
    given_messages: list[str] = field(default_factory=list)

    def run(self, rewards: Sequence[Reward], rows: Iterable[Row]) -> None:
        rows = list(rows)
        with patch.dict(os.environ, _AS_IN_A_RANK | dict(os.environ)):
            for reward in rewards:
                own = [row for row in rows if reward.settings.trial and reward.applies_to(row)]
                if own and reward.settings.use == "judge":
                    self._try_the_judge(reward, own[0])
                elif own and reward.settings.use not in MODEL_BASED:  # Planning loads no weights.
                    self._try(reward, own)

    def _try_the_judge(self, reward: Reward, row: Row) -> None:
        """Two requests, since each is paid for."""
        try:
            [scores] = Scorer([reward], self.columns).score(self._groups(row)[:1], self.state)
        except (RewardCrashed, RewardError) as error:
            raise InputError(_sentence(error)) from None
        if all(score.total is None for score in scores):
            self.notes.append(
                f"In a trial, the judge {reward.name} gave no readable verdict. Try it with `grpo score`."
            )

    def _try(self, reward: Reward, rows: list[Row]) -> None:
        if _wants_messages(reward, self.columns, self._groups(rows[0])[0]):
            self.given_messages.append(reward.name)
            reward = reward.with_messages()
        scorer, missed = Scorer([reward], self.columns), []
        for row in rows:
            scores, errors = [], []
            for group in self._groups(row):
                try:
                    scores.append([score.parts[reward.name] for score in scorer.score([group], self.state)[0][:2]])
                except (RewardCrashed, RewardError) as error:
                    errors.append(error)
            # A service may be back by the time of training, which tries again.
            if not scores and not isinstance(errors[0].__cause__, ConnectionError | TimeoutError):
                advice = "Correct the reward or the row, or give the reward `trial: false`."
                raise InputError(f"{_sentence(errors[0])} {advice}")
            if errors:
                self.notes.append(f"{_sentence(errors[0])} In training, that would fail the run.")
                return
            if "solution" in row.columns and not any(a is not None and (b is None or a > b) for a, b in scores):
                missed.append(row)
        if missed and reward.keywords & _FOR_THE_ANSWER:
            self.notes.append(
                f"The reward {reward.name} scores the reference answer no higher than a wrong one on {len(missed)} of "
                f"{len(rows)} rows tried, such as {missed[0].origin} ({str(missed[0].columns['solution'])[:60]!r}). "
                "Unless it wants answers in a form of its own, the reward and the data do not fit."
            )

    def _groups(self, row: Row) -> list[Answers]:
        wrong = [_WRONG_ANSWER] * (self.group_size - 1)
        texts = ([way.format(row.columns.get("solution", 1)), *wrong] for way in _WAYS_TO_ANSWER)
        return [Answers(row, group, list(map(self.encode, group))) for group in texts]


def _sentence(error: Exception) -> str:
    return f"In a trial, {str(error)[0].lower()}{str(error)[1:].rstrip('.')}."


def _wants_messages(reward: Reward, columns: Sequence[str], answers: Answers) -> bool:
    """A function written for TRL's conversations takes a string for a list of messages, and fails in a known way."""

    def failure(of: Reward) -> str:
        try:
            Scorer([of], columns).score([answers], TrainerState(max_steps=1))
        except (RewardCrashed, RewardError) as error:
            return str(error)
        return ""

    if reward.code_hash is None or reward.settings.format != "text":
        return False
    return bool(_TEXT_AS_MESSAGES.search(failure(reward))) and not failure(reward.with_messages())


def score_file(config: Config, path: Path) -> Iterator[dict[str, Any]]:
    """Yield a line for each of the file's, once all of them have been checked."""
    if not (rewards := load_rewards(config.rewards, config)):
        raise InputError("Only the environment scores here, and that needs a model's turns. Use `grpo evaluate`.")
    answers = [_answer(record, config.data.columns) for record in read_file(path, ["completion"])]
    if not answers:
        raise InputError(f'{path} holds no rows. Add lines such as {{"completion": "4", "solution": "4"}}.')
    for row, _ in answers:
        check_row(rewards, row)
    columns = sorted(set(itertools.chain.from_iterable(row.columns for row, _ in answers)))
    check_columns_exist(rewards, columns, str(path))

    encode = _encoder(config, rewards)
    for index, reward in enumerate(rewards):
        first = next((Answers(row, [text], [encode(text)]) for row, text in answers if reward.applies_to(row)), None)
        if first and _wants_messages(reward, columns, first):
            rewards[index] = reward.with_messages()
    scorer = Scorer(rewards, columns)
    for row, text in answers:
        try:
            [[score]] = scorer.score(
                [Answers(row, [text], [encode(text)])], TrainerState(max_steps=config.train.steps or 1)
            )
        except RewardCrashed as error:
            raise RewardError(str(error)) from None
        yield {"completion": text, "reward": score.total, "rewards": score.parts}


def _answer(record: Record, columns: Mapping[str, str]) -> tuple[Row, str]:
    fields = dict(record.fields)
    if "completion" not in fields:
        raise InputError(f"{record.origin}: this row has no 'completion'. Add the text to score.")
    match fields.pop("completion"):
        case [*_, {"content": str(text)}] | str(text):
            pass
        case None:
            text = ""
        case _:
            raise InputError(f"{record.origin}: 'completion' must be text. Put it in quotes.")
    example = to_example(Record(record.origin, fields), needs_prompt=False, columns=columns)
    return Row("", record.origin, example.messages, [], example.columns), text


def _encoder(config: Config, rewards: list[Reward]) -> Callable[[str], list[int]]:
    """A tokenizer takes seconds to load, so that waits until a reward might read `completion_ids`."""
    files = [Path(reward.settings.use.rpartition(":")[0]) for reward in rewards if reward.code_hash]
    named = any("completion_ids" in reward.keywords for reward in rewards)
    if not named and not any(re.search(b"(completion|response_token)_ids", file.read_bytes()) for file in files):
        return lambda _: []
    from grpo_core.planning.pinning import pin_model
    from grpo_core.policy.models import open_tokenizer

    tokenizer = open_tokenizer(pin_model(config.model))
    return lambda text: tokenizer.encode(text, add_special_tokens=False)
