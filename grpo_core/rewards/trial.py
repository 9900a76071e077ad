"""Trying the rewards on a file of completions, with no model and no run."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from grpo_core.config import Config
from grpo_core.data.prepare import check_columns
from grpo_core.data.readers import Record, read_file
from grpo_core.data.rows import Row
from grpo_core.data.shapes import to_example
from grpo_core.errors import InputError, RewardError
from grpo_core.rewards.loading import Reward, check_columns_exist, columns_for_every_row, load_rewards
from grpo_core.rewards.scoring import Answers, RewardCrashed, Scorer, TrainerState


def score_file(config: Config, path: Path) -> Iterator[dict[str, Any]]:
    """Yield a line for each of the file's, once all of them have been checked."""
    rewards = load_rewards(config.rewards)
    answers = [_answer(record) for record in read_file(path, ["completion"])]
    if not answers:
        raise InputError(f'{path} holds no rows. Add lines such as {{"completion": "4", "solution": "4"}}.')
    for row, _ in answers:
        check_columns(row, columns_for_every_row(rewards))
    columns = sorted(set(itertools.chain.from_iterable(row.columns for row, _ in answers)))
    check_columns_exist(rewards, columns, str(path))

    scorer, encode = Scorer(rewards, columns), _encoder(config, rewards)
    for row, text in answers:
        try:
            [[score]] = scorer.score(
                [Answers(row, [text], [encode(text)])], TrainerState(max_steps=config.train.steps or 1)
            )
        except RewardCrashed as error:
            raise RewardError(str(error)) from None
        yield {"completion": text, "reward": score.total, "rewards": score.parts}


def _answer(record: Record) -> tuple[Row, str]:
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
    example = to_example(Record(record.origin, fields), needs_prompt=False)
    return Row("", record.origin, example.messages, [], example.columns), text


def _encoder(config: Config, rewards: list[Reward]) -> Callable[[str], list[int]]:
    """A tokenizer takes seconds to load, so that waits until a reward might read `completion_ids`."""
    files = [Path(reward.settings.use.rpartition(":")[0]) for reward in rewards if reward.code_hash]
    named = any("completion_ids" in reward.keywords for reward in rewards)
    if not named and not any(b"completion_ids" in file.read_bytes() for file in files):
        return lambda _: []
    from grpo_core.planning.pinning import pin_model
    from grpo_core.policy.models import open_tokenizer

    tokenizer = open_tokenizer(pin_model(config.model))
    return lambda text: tokenizer.encode(text, add_special_tokens=False)
