"""The one way in which a child is run: watched for progress, ended on any fault, and explained."""

import itertools
import math
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from grpo_core.config import GuardSettings
from grpo_core.files import Tail, read_json, write_json
from grpo_core.jobs import JobFolder
from grpo_core.run_folder import RunFolder
from infra import launchers
from infra.child import Child
from infra.diagnosis import Failure, StageFailed, collect_stacks, diagnose_exit, diagnose_stall, oom_kills
from infra.environment import child_environment
from infra.reporting import Reporter
from infra.signals import stop_request
from infra.watch import JobWatch

_POLL_SECONDS = 0.1
_SUMMARY_SECONDS = 5  # For torchrun to say how a rank died.
_EXIT_SECONDS = 20


class Service(Protocol):
    """A process that jobs rely on, and that outlives one which succeeds."""

    is_ready: bool

    def start(self) -> dict[str, Any]:
        """Start it unless it runs, and return further arguments for the job."""

    def stop(self) -> None: ...

    def failure(self, stall_seconds: float) -> Failure | None: ...


@dataclass(frozen=True)
class Job:
    stage: str
    entry: str  # module:function
    arguments: Mapping[str, Any]
    ranks: int | None = None  # None is one plain process, without torchrun.
    environment: Mapping[str, str] = field(default_factory=dict)
    deadline: float = math.inf  # On the monotonic clock. At it the job is asked to stop, which is no failure.
    on_poll: Callable[[], None] = lambda: None
    service: Service | None = None


class Supervisor:
    def __init__(self, run: RunFolder, guard: GuardSettings, reporter: Reporter) -> None:
        self._run, self._guard, self._reporter = run, guard, reporter
        self.locks: list[int] = []  # Descriptors that every keeper holds too.

    def run(self, job: Job, on_retry: Callable[[Job, Failure], Job] = lambda job, _: job) -> Any:
        """Return the job's result, or None if its deadline cut it off. Each attempt is gone before the next starts."""
        for retries_left in range(self._guard.retries, -1, -1):
            stop_request.check()
            try:
                return self._attempt(job)
            except StageFailed as error:
                if job.service:  # It may be the cause, or be left in mid-update.
                    job.service.stop()
                stop_request.check()
                if not retries_left or error.failure.kind in ("input", "fatal"):
                    raise
                self._reporter.notice(f"{str(error).rstrip('.')}. Trying again ({retries_left - 1} more after this).")
                job = on_retry(job, error.failure)

    def _attempt(self, job: Job) -> Any:
        number = next(n for n in itertools.count(1) if not (self._run.logs / f"{job.stage}-{n}.log").exists())
        name = f"{job.stage}-{number}"
        folder, log = JobFolder(self._run.scratch / name), self._run.logs / f"{name}.log"
        shutil.rmtree(folder.path, ignore_errors=True)
        folder.path.mkdir(parents=True)
        arguments = {**job.arguments, **(job.service.start() if job.service else {})}
        write_json(folder.order, {"entry": job.entry, "arguments": arguments, "log": str(self._run.logs / name)})
        command, environment = launchers.single_process(folder), child_environment(job.ranks or 1)
        if job.ranks:
            command, environment = launchers.torchrun(folder, job.ranks), environment | launchers.TORCHRUN_ENVIRONMENT

        watch, kills_before = JobWatch(folder, job.ranks or 1), oom_kills()
        with Child(command, environment | dict(job.environment), log, self.locks) as child:
            outcome = self._follow(job, folder, child, watch)
        stop_request.check()

        if folder.result.exists():
            if outcome is not None or child.status != 0:
                how = "its processes did not exit, and were ended" if outcome else "a process failed on its way out"
                self._reporter.notice(
                    f"Teardown failed after the {job.stage} stage: {how} (see {log.parent / name}*). "
                    "The stage's work was done, and is used."
                )
            return read_json(folder.result)
        if outcome == "out of time":
            return None
        failure = outcome
        if outcome is None and child.status is None:
            failure = Failure(step=watch.step, cause="the keeper of its processes was killed", kind="crash")
        if not isinstance(failure, Failure):
            text, oom_killed = log.read_text(errors="replace"), oom_kills() > kills_before
            failure = diagnose_exit(watch, child.status, text, under_torchrun=bool(job.ranks), oom_killed=oom_killed)
        if job.service and failure.cause.startswith("ServerError"):
            failure = self._death_of(job.service, watch) or failure
        own_log = folder.log(failure.rank) if failure.rank is not None else log
        where = {"stage": job.stage, "attempt": number, "log": failure.log or str(own_log if own_log.exists() else log)}
        raise StageFailed(failure.model_copy(update=where))

    def _death_of(self, service: Service, watch: JobWatch, patience: float = 3) -> Failure | None:
        """A rank may see a server fail a moment before it exits, and the server's log has the first cause."""
        deadline = time.monotonic() + patience
        while (failure := service.failure(self._guard.stall_seconds)) is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return failure and failure.model_copy(update={"step": watch.step})

    def _follow(self, job: Job, folder: JobFolder, child: Child, watch: JobWatch) -> Failure | str | None:
        """Watch until the job ends (None), or has to be ended (a failure, or the name of a time limit)."""
        notices, guard = Tail(folder.notices), self._guard
        limits: dict[str, float] = {}
        while True:
            ended, now = child.has_ended, time.monotonic()
            watch.look(child.pid)
            for text in notices.read():
                self._reporter.notice(text)
            self._reporter.activity(watch.ranks[0].phase)
            job.on_poll()
            if ended:
                return None

            if stop_request.signal_number is not None:
                if watch.step is None:  # No step has begun, so there is nothing to save.
                    return "cancelled"
                if "cancelled" not in limits:
                    limits["cancelled"] = now + guard.grace_seconds
                    self._reporter.notice(f"Stopping: this step has {guard.grace_seconds:g} s to finish and be saved.")
                    folder.stop_request.touch()
            # Ask a step early, so that a step longer than the grace period is not thrown away.
            if now + watch.longest_step_seconds > job.deadline and "out of time" not in limits:
                limits["out of time"] = max(job.deadline, now) + guard.grace_seconds
                folder.stop_request.touch()

            if folder.result.exists():
                limits.setdefault("teardown", now + min(_EXIT_SECONDS, guard.stall_seconds + 5))
            elif watch.has_lost_a_rank:
                limits.setdefault("lost a rank", now + _SUMMARY_SECONDS)
            elif job.service and (failure := self._death_of(job.service, watch, patience=0)):
                return failure
            # While a service starts, a rank may be waiting for a file that the service is downloading.
            elif (not job.service or job.service.is_ready) and watch.has_stalled(guard.stall_seconds):
                return diagnose_stall(watch, folder)
            for name, limit in limits.items():
                if now > limit:
                    if name == "teardown":
                        collect_stacks(watch, folder)
                    return name
            time.sleep(_POLL_SECONDS)
