"""Which checkpoints a run has, and the order of moves that keeps at least one whole. Nothing here imports torch."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from grpo_core import progress
from grpo_core.errors import InputError
from grpo_core.files import flush_to_disk, publish, write_json
from grpo_core.run_folder import FORMAT_VERSION, RunFolder, check_format

STATE_FILE = "grpo_checkpoint.json"

# Optimizer state is twice a model's size. The second newest is kept in case the newest is found damaged.
OPTIMIZER_STATES_KEPT = 2


class CheckpointState(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    updates: int
    log_bytes: dict[str, int]
    model_bytes: dict[str, int]
    optimizer_bytes: dict[str, int]


class Ratings(BaseModel):
    """The contents of `selection.json`."""

    exam: str | None = None  # A hash of the rows and settings. Rewards of different exams cannot be compared.
    rewards: dict[int, float | None] = {}


@dataclass(frozen=True)
class Checkpoint:
    model: Path
    optimizer: Path
    state: CheckpointState


class Checkpoints:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self.draft_model = run.scratch / "saving" / "model"
        self.draft_optimizer = run.scratch / "saving" / "optimizer"

    def steps(self) -> list[int]:
        return _steps_in(self._run.checkpoints)

    def model(self, step: int) -> Path:
        return self._run.checkpoints / f"step-{step}"

    def latest(self) -> Checkpoint | None:
        """Return the newest checkpoint whose model and optimizer state are both whole."""
        steps = self.steps()
        for step in reversed(steps):
            if checkpoint := self._open(step):
                return checkpoint
        if steps:
            raise InputError(
                f"No checkpoint in {self._run.checkpoints} is whole, with its state in {self._run.optimizer}. "
                "Restore the missing files, or start a new run with one of them as `model`."
            )
        return None

    def rewind(self, notice: Callable[[str], None] = progress.notice) -> Checkpoint | None:
        """Bring the run folder back to its latest checkpoint, as if nothing had happened after it."""
        latest = self.latest()
        step = latest.state.step if latest else 0
        shutil.rmtree(self.draft_model.parent, ignore_errors=True)
        for damaged in [other for other in self.steps() if other > step]:
            aside = self._run.path / "damaged" / f"step-{damaged}"
            notice(f"Checkpoint {damaged} is not whole. It is moved to {aside}; going on from step {step}.")
            shutil.rmtree(aside, ignore_errors=True)
            publish(self.model(damaged), aside)
        for unfinished in [other for other in _steps_in(self._run.optimizer) if other > step]:
            self._remove(self._optimizer(unfinished))
        if (ratings := self.ratings()).rewards.keys() - range(step + 1):
            ratings.rewards = {rated: reward for rated, reward in ratings.rewards.items() if rated <= step}
            write_json(self._run.selection, ratings.model_dump())
        for log in self._logs():
            size = latest.state.log_bytes[log.name] if latest else 0
            with log.open("ab") as file:
                file.truncate(min(size, log.stat().st_size))
        return latest

    def commit(self, step: int, updates: int) -> None:
        """Publish the drafts. The model's rename comes last, and is the moment at which the checkpoint exists."""
        for log in self._logs():
            flush_to_disk(log)
        state = CheckpointState(
            step=step,
            updates=updates,
            log_bytes={log.name: log.stat().st_size for log in self._logs()},
            model_bytes=_sizes(self.draft_model),
            optimizer_bytes=_sizes(self.draft_optimizer),
        )
        write_json(self.draft_model / STATE_FILE, state.model_dump())
        publish(self.draft_optimizer, self._optimizer(step))
        publish(self.draft_model, self.model(step))

    def ratings(self, exam: str | None = None) -> Ratings:
        """Return the rewards that were noted for `exam`, or by default for the latest one."""
        path = self._run.selection
        stored = Ratings.model_validate_json(path.read_bytes()) if path.exists() else Ratings()
        return stored if exam in (None, stored.exam) else Ratings(exam=exam)

    def rate(self, step: int, reward: float | None, exam: str) -> None:
        ratings = self.ratings(exam)
        ratings.rewards[step] = reward
        write_json(self._run.selection, ratings.model_dump())

    def best(self) -> int | None:
        """Return the step with the highest held-out reward, and of equals the latest."""
        rewards = self.ratings().rewards
        rated = [(reward, step) for step in self.steps() if (reward := rewards.get(step)) is not None]
        return max(rated)[1] if rated else None

    def retain(self, keep: int) -> None:
        for step in set(self.steps()[:-keep]) - {self.best()}:
            self._remove(self.model(step))
        for step in _steps_in(self._run.optimizer)[: -min(keep, OPTIMIZER_STATES_KEPT)]:
            self._remove(self._optimizer(step))

    def _optimizer(self, step: int) -> Path:
        return self._run.optimizer / f"step-{step}"

    def _logs(self) -> list[Path]:
        return [self._run.metrics, self._run.completions]

    def _open(self, step: int) -> Checkpoint | None:
        model, optimizer = self.model(step), self._optimizer(step)
        try:
            stored = json.loads((model / STATE_FILE).read_bytes())
            check_format(stored.get("format_version"), model)
            state = CheckpointState.model_validate(stored)
            whole = state.model_bytes.items() <= _sizes(model).items()
            whole &= state.optimizer_bytes.items() <= _sizes(optimizer).items()
        except (FileNotFoundError, ValueError):
            return None
        return Checkpoint(model, optimizer, state) if whole else None

    def _remove(self, folder: Path) -> None:
        """Take the name away first, so that a kill in mid-removal leaves no half of a checkpoint under it."""
        bin_ = self._run.scratch / "removing"
        shutil.rmtree(bin_, ignore_errors=True)
        bin_.parent.mkdir(exist_ok=True)
        folder.rename(bin_)
        shutil.rmtree(bin_)


def _steps_in(folder: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name))


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.is_file()}
