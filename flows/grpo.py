"""The flow: plan, prepare data, start rollout, train, evaluate, gate, register."""

from pathlib import Path
from typing import Any

from prefect import flow, states
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.runtime import flow_run

from flows.display import open_display
from grpo_core.config import load_config
from infra.records import Judged
from infra.run import Run, new_run_path, open_run
from infra.signals import Cancelled
from tasks import stages
from tasks.tracking import tracked


@flow(name="grpo", persist_result=False)
def grpo(config: str, overrides: list[str] | None = None, run_dir: str | None = None) -> Any:
    """Train a model with GRPO, compare it with the champion, and register it. Returns what `result.json` holds."""
    settings = load_config(config, overrides or [])
    path = Path(run_dir) if run_dir else new_run_path(settings, key=flow_run.id)  # So a retry finds its folder.
    try:
        with open_display() as display, open_run(settings, path, display) as run:
            run.result.flow_run_id = flow_run.id
            _run_stages(run)
    except Cancelled as stop:
        return states.Cancelled(message=str(stop))
    return run.result.model_dump()


def _run_stages(run: Run) -> None:
    model = stages.plan(run)
    plan = stages.prepare_data(run, model)
    with tracked(run, plan) as tracker:
        rollout = stages.start_rollout(run, plan)
        trained = stages.train(run, plan, rollout)
        judged = Judged.stored(run.folder, trained.step)
        if judged is None:
            evaluated = stages.evaluate(run, tracker, plan, rollout, trained)
            judged = stages.gate(run, trained, evaluated)
        stages.register(run, tracker, judged)


def flush_prefect() -> None:
    """Send the logs and task states that Prefect still holds, before an embedded server is ended."""
    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)
