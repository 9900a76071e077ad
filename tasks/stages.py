"""The stages as Prefect tasks.

None is cached or retried by Prefect: each is safe to run again, and the supervisor is the one layer that retries.
They are called directly and not submitted, since only the main thread hears a signal.
"""

from collections.abc import Callable
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from grpo_core.planning.plan import ModelSource, Plan
from infra.records import Baseline, Evaluated, Judged, Rollout, Trained
from infra.run import Run
from infra.supervisor import Job
from tasks.tracking import Tracker


def _stage(name: str) -> Callable[..., Any]:
    return task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False, retries=0)


@_stage("plan")
def plan(run: Run) -> ModelSource:
    return run.plan()


@_stage("prepare data")
def prepare_data(run: Run, model: ModelSource) -> Plan:
    return run.prepare(model)


@_stage("start rollout")
def start_rollout(run: Run, plan: Plan) -> Rollout:
    return run.start_rollout(plan)


@_stage("train")
def train(run: Run, plan: Plan, rollout: Rollout) -> Trained:
    return run.train(plan, rollout)


@_stage("evaluate")
def evaluate(run: Run, tracker: Tracker, plan: Plan, rollout: Rollout, trained: Trained) -> Evaluated:
    run.stage("evaluate")
    tracker.run_id()
    champion = run.supervisor.run(Job("champion", "tasks.registry:fetch_champion", {"name": plan.config.name}))
    baseline = Baseline.model_validate(champion) if champion else Baseline(model=plan.model)
    return run.evaluate(plan, rollout, trained, baseline)


@_stage("gate")
def gate(run: Run, trained: Trained, evaluated: Evaluated) -> Judged:
    return run.gate(trained, evaluated)


@_stage("register")
def register(run: Run, tracker: Tracker, judged: Judged) -> Judged:
    run.stage("register")
    if judged.model_version is not None:
        return judged
    job = Job("register", "tasks.registry:register", {"run": str(run.folder.path), "run_id": tracker.run_id()})
    return run.store(Judged.model_validate(run.supervisor.run(job)))
