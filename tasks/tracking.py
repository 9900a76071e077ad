"""Copying a run's settings, metrics and sample completions to MLflow.

The run folder is the record and MLflow is a copy, brought up to date by a thread of its own. So a slow or absent
server holds up neither training nor the supervisor, and the copy catches up when the server is back.
"""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from grpo_core.errors import GrpoError, first_line
from grpo_core.files import read_json, read_lines, write_json
from grpo_core.planning.plan import Plan
from infra.environment import grpo_home
from infra.run import Run
from infra.signals import Cancelled, stop_request
from tasks.store import artifact_location, tracking_uri, without_credentials

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SYNC_SECONDS = 5
_CLOSING_SECONDS = 20
_SAMPLE_COMPLETIONS = 256


def metric_name(name: str) -> str:
    """Spell out what MLflow refuses, such as the @ of pass@1, in a way that keeps different names different."""
    return re.sub(r"[^\w/]", lambda match: f"-{ord(match[0]):x}-", name)[:250]


@contextmanager
def tracked(run: Run, plan: Plan) -> Iterator["Tracker"]:
    tracker = Tracker(run, plan)
    try:
        yield tracker
    except BaseException as error:
        tracker.close("KILLED" if isinstance(error, Cancelled) else "FAILED")
        raise
    tracker.close("FINISHED")


class Tracker:
    def __init__(self, run: Run, plan: Plan) -> None:
        # By default one call to a server that is down blocks for four minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        self._run, self._plan = run, plan
        self._client: MlflowClient
        self._run_id: str | None = None
        self._logged_step, self._metrics_seen = 0, (0, 0)
        self._final_status: str | None = None
        self._error: str | None = None
        self._rounds = 0
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._keep_in_step, name="mlflow", daemon=True)
        self._thread.start()

    def run_id(self) -> str:
        """Wait until MLflow has the run and its metrics."""
        deadline, wanted = time.monotonic() + max(self._plan.config.guard.stall_seconds, 60), self._rounds + 2
        while self._rounds < wanted and time.monotonic() < deadline:
            stop_request.check()
            self._wake.set()
            time.sleep(0.05)
        if self._run_id is None or self._error or self._rounds < wanted:
            raise GrpoError(
                f"MLflow at {without_credentials(tracking_uri())} cannot be used ({self._error or 'no answer'}). "
                f"Training is saved: when it is back, run again with --run-dir {self._run.folder.path}"
            )
        return self._run_id

    def close(self, status: str) -> None:
        self._final_status = status
        self._wake.set()
        self._thread.join(_CLOSING_SECONDS)

    def _keep_in_step(self) -> None:
        while True:
            status = self._final_status
            try:
                self._run_id = self._run.result.mlflow_run_id = self._run_id or self._open()
                self._log_new_steps(self._run_id)
                if status:
                    self._finish(self._run_id, status)
                self._error = None
            except Exception as error:
                if self._error is None:
                    self._run.notice("MLflow cannot be reached. The run goes on, and its metrics will catch up.")
                self._error = without_credentials(first_line(error))[:300]
            self._rounds += 1
            if status:
                return
            self._wake.wait(_SYNC_SECONDS)
            self._wake.clear()

    def _open(self) -> str:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        grpo_home().mkdir(parents=True, exist_ok=True)
        self._client = client = MlflowClient(tracking_uri())
        run_id = self._earlier_run() or self._new_run()
        # A parameter can never change, so a setting that differs on a resume becomes a tag.
        logged, plan = client.get_run(run_id).data.params, self._plan
        values = plan.config.flat() | {"data_hash": plan.data.hash, "engine": plan.engine, "dtype": plan.dtype}
        values |= {"model_revision": plan.model.revision or plan.model.fingerprint}
        texts = {key: str(value)[:6000] for key, value in values.items()}
        client.log_batch(run_id, params=[Param(key, text) for key, text in texts.items() if key not in logged])
        for key, text in texts.items():
            if logged.get(key, text) != text:
                client.set_tag(run_id, f"resumed.{key}", text)
        history = client.get_metric_history(run_id, "step_seconds")
        self._logged_step = max((point.step for point in history), default=0)
        return run_id

    def _earlier_run(self) -> str | None:
        from mlflow.exceptions import MlflowException

        if not self._run.folder.tracking.exists():
            return None
        run_id = read_json(self._run.folder.tracking)["mlflow_run_id"]
        try:
            if self._client.get_run(run_id).info.lifecycle_stage != "active":
                return None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        self._client.update_run(run_id, status="RUNNING")
        return run_id

    def _new_run(self) -> str:
        client, name, folder = self._client, self._plan.config.name, self._run.folder
        experiment = client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(name, artifact_location())
        tags = {"run_dir": str(folder.path), "flow_run_id": self._run.result.flow_run_id or ""}
        run_id = client.create_run(experiment_id, tags=tags, run_name=folder.path.name).info.run_id
        write_json(folder.tracking, {"mlflow_run_id": run_id})
        return run_id

    def _log_new_steps(self, run_id: str) -> None:
        """A step that is done again after a retry is not logged again: MLflow would keep both points."""
        path = self._run.folder.metrics
        if not path.exists() or (state := (path.stat().st_size, path.stat().st_mtime_ns)) == self._metrics_seen:
            return
        for line in read_lines(path):
            if (step := line.pop("step")) > self._logged_step:
                self._log(run_id, line, step)
                self._logged_step = step
        self._metrics_seen = state

    def _log(self, run_id: str, values: dict[str, Any], step: int) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(metric_name(name), value, now, step) for name, value in values.items() if value is not None]
        self._client.log_batch(run_id, metrics=metrics)

    def _finish(self, run_id: str, status: str) -> None:
        folder = self._run.folder
        self._client.set_terminated(run_id, status)
        if samples := list(deque(read_lines(folder.completions), _SAMPLE_COMPLETIONS)):
            table = {"columns": list(samples[0]), "data": [list(sample.values()) for sample in samples]}
            self._client.log_dict(run_id, table, "completions.json")
            self._client.set_tag(run_id, "mlflow.loggedArtifacts", '[{"path": "completions.json", "type": "table"}]')
        for path in (folder.config, folder.plan, folder.evaluation, folder.verdict):
            if path.exists():
                self._client.log_artifact(run_id, str(path))
