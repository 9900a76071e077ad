"""Training a sweep's variants, some side by side, and stopping those that fall clearly behind."""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from grpo_core.evals.sweeps import why_hopeless
from grpo_core.storage.checkpoints import Checkpoints
from grpo_core.storage.early_stop_rules import CURVE_REWARD, Point
from grpo_core.storage.plan import Plan
from grpo_core.storage.run_logs import read_log
from grpo_core.storage.sweep import Sweep, Variant
from infra.process.child import Child
from infra.process.environment import usable_cores
from infra.process.signals import stop_request
from infra.run.results import Result

_POLL_SECONDS = 0.5


@dataclass
class _Running:
    variant: Variant
    process: Child
    log: Path
    started_at: float
    points_told: int
    is_stopping: bool = False

    def ask_to_stop(self) -> None:
        """It finishes its step and saves. A second signal would cut that short."""
        if self.process.pid and not self.is_stopping and not self.process.has_ended:
            self.is_stopping = True
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, signal.SIGTERM)


class Race:
    """Each variant is a child of the flow run `parent_id`. None outlives this process."""

    def __init__(
        self, sweep: Sweep, parent_id: str, at_once: int, say: Callable[[str], None], *, stops_early: bool
    ) -> None:
        self._sweep = sweep
        self._parent_id = parent_id
        self._at_once = at_once
        self._say = say
        self._stops_early = stops_early
        self._running: list[_Running] = []

    def run(self) -> None:
        """Return once no variant is waiting. After a request to stop, all that run save, and it raises `Cancelled`."""
        waiting = [variant for variant in self._sweep.variants if variant.status == "waiting"]
        with ExitStack() as processes:
            while self._running or (waiting and not stop_request.is_asked):
                if waiting and len(self._running) < self._at_once and not stop_request.is_asked:
                    self._start(waiting.pop(0), processes)
                for running in list(self._running):
                    self._look_after(running)
                time.sleep(_POLL_SECONDS)
        stop_request.check()

    def _start(self, variant: Variant, processes: ExitStack) -> None:
        log = Path(f"{variant.run_dir}.log")
        command = [sys.executable, "-P", "-m", "flows.sweep.child", self._parent_id, variant.config, variant.run_dir]
        shares = {"OMP_NUM_THREADS": str(max(usable_cores() // self._at_once, 1))} if self._at_once > 1 else {}
        started_at = time.time()
        process = processes.enter_context(Child(command, shares | dict(os.environ), log))
        variant.reason = None
        self._running.append(_Running(variant, process, log, started_at, points_told=len(_curve_of(variant))))
        self._say(f"{variant.title}: started, in {variant.run_dir}")

    def _look_after(self, running: _Running) -> None:
        variant = running.variant
        has_ended = running.process.has_ended
        curve = _curve_of(variant)
        for point in curve[running.points_told :]:
            if point[CURVE_REWARD] is not None:
                self._say(f"{variant.title}: step {point['step']}  held-out reward {point[CURVE_REWARD]:.3f}")
        has_new_point = len(curve) > running.points_told
        running.points_told = len(curve)
        if has_ended:
            self._finish(running)
            return
        if self._stops_early and has_new_point and not variant.reason:
            rivals = [other for other in self._sweep.variants if other is not variant and not other.reason]
            variant.reason = why_hopeless(curve, Plan.read(variant.folder).steps, map(_curve_of, rivals))
        if variant.reason or stop_request.is_asked:
            running.ask_to_stop()

    def _finish(self, running: _Running) -> None:
        running.process.close()
        self._running.remove(running)
        variant = running.variant
        folder = variant.folder
        result = Result.stored(folder)
        if result and folder.result.stat().st_mtime < running.started_at:  # An earlier try has left it.
            result = None

        if result and result.status == "completed":
            variant.status = "trained"
            variant.reason = None
        elif variant.reason:
            variant.status = "stopped"
        elif not running.is_stopping:
            variant.status = "failed"
            variant.reason = result.reason if result else f"It left no result. See {running.log}."
        rewards = [point[CURVE_REWARD] for point in _curve_of(variant) if point["step"] > 0]
        if variant.status == "trained":  # A stop at its last step has left that checkpoint without a rating.
            rewards = [*Checkpoints(folder).ratings().rewards.values(), *rewards[-1:]]
        variant.reward = max((reward for reward in rewards if reward is not None), default=None)
        variant.step = result.step if result else None
        self._sweep.write()
        self._say(f"{variant.title}: {variant.status}. {variant.reason or ''}".rstrip())


def _curve_of(variant: Variant) -> list[Point]:
    return list(read_log(variant.folder.curve))
