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
            publish(self._model(damaged), aside)
        for unfinished in [other for other in _steps_in(self._run.optimizer) if other > step]:
            self._remove(self._optimizer(unfinished))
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
        publish(self.draft_model, self._model(step))

    def retain(self, keep: int) -> None:
        for step in self.steps()[:-keep]:
            self._remove(self._model(step))
        for step in _steps_in(self._run.optimizer)[: -min(keep, OPTIMIZER_STATES_KEPT)]:
            self._remove(self._optimizer(step))

    def _model(self, step: int) -> Path:
        return self._run.checkpoints / f"step-{step}"

    def _optimizer(self, step: int) -> Path:
        return self._run.optimizer / f"step-{step}"

    def _logs(self) -> list[Path]:
        return [self._run.metrics, self._run.completions]

    def _open(self, step: int) -> Checkpoint | None:
        model, optimizer = self._model(step), self._optimizer(step)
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
