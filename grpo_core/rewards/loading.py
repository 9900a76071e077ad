"""Turning the config's `rewards` into functions, and finding which columns they need."""

import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from grpo_core import progress
from grpo_core.config import RewardSettings
from grpo_core.errors import InputError, first_line, suggestion
from grpo_core.rewards.builtin import BUILT_IN

ALWAYS_PASSED = ("completions", "prompts", "messages", "completion_ids", "trainer_state")


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    settings: RewardSettings
    keywords: frozenset[str]
    takes_any_keyword: bool
    needs: tuple[str, ...]
    code_hash: str | None  # None for a built-in.

    def __call__(self, arguments: dict[str, Any]) -> Any:
        return self.function(**{k: v for k, v in arguments.items() if self.takes_any_keyword or k in self.keywords})


def load_rewards(all_settings: Sequence[RewardSettings]) -> list[Reward]:
    modules: dict[Path, ModuleType] = {}
    rewards: list[Reward] = []
    for settings in all_settings:
        file, _, name = settings.use.rpartition(":")
        if file:
            progress.phase("load", f"the reward file {file}")
            path = Path(file)
            modules[path] = modules.get(path) or _import(path)
            function, code_hash = _function_in(modules[path], name, path), _hash_of(path)
        elif name in BUILT_IN:
            function, code_hash = BUILT_IN[name], None
            settings = settings.model_copy(update={"format": "text"})
        else:
            raise InputError(
                f"rewards: '{name}' is not a built-in. {suggestion(name, BUILT_IN)} Yours is FILE.py:NAME."
            )
        if any(reward.name == name for reward in rewards):
            name = f"{name}_{len(rewards) + 1}"
        rewards.append(Reward(name, function, settings, *_keywords(function, name), code_hash))
    return rewards


def columns_for_every_row(rewards: Sequence[Reward]) -> dict[str, str]:
    """Built-ins cannot score a row without their columns. A user's function is given None and may cope."""
    return {column: reward.name for reward in rewards if reward.code_hash is None for column in reward.needs}


def check_columns_exist(rewards: Sequence[Reward], columns: Collection[str], origin: str) -> None:
    for reward in rewards:
        for column in reward.needs:
            if column not in columns:
                raise InputError(
                    f"The reward {reward.name} needs the column '{column}', and no row of {origin} has it. "
                    f"Add the column or rename the parameter. {suggestion(column, [*columns, *ALWAYS_PASSED])}"
                )


def _hash_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


def _import(path: Path) -> ModuleType:
    name = f"grpo_reward_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None:
        raise InputError(f"rewards: {path} is not a Python file. Write FILE.py:NAME.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Last, so that it finds its neighbours and they hide no package.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # From the source itself: cached bytecode misses an edit of the same size within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}:{lines[-1]}" if lines else path
        raise InputError(f"{where}: the reward file cannot be imported ({first_line(error)}). Correct it.") from None
    return module


def _function_in(module: ModuleType, name: str, path: Path) -> Callable[..., Any]:
    function = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{path} has no function '{name}'. {suggestion(name, defined) if defined else 'Define it.'}")
    if inspect.isclass(function):
        try:
            return cast(Callable[..., Any], function())
        except Exception as error:
            raise InputError(f"{path}: {name}() failed ({first_line(error)}). Name an instance instead.") from None
    return function


def _keywords(function: Callable[..., Any], name: str) -> tuple[frozenset[str], bool, tuple[str, ...]]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise InputError(f"The reward {name} is not callable with keywords. Wrap it in a function.") from None
    if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters):
        raise InputError(f"The reward {name} is called with keywords. Remove the `/` from its parameters.")
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    needs = tuple(p.name for p in named if p.default is p.empty and p.name not in ALWAYS_PASSED)
    return frozenset(parameter.name for parameter in named), takes_any, needs
