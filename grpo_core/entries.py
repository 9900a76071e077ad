"""What each supervised job runs. Arguments and results are JSON, and each job imports only what it needs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo_core.config import Config
from grpo_core.jobs import JobFolder
from grpo_core.planning.plan import ModelSource, Plan
from grpo_core.run_folder import RunFolder
from grpo_core.startup import quick_imports


def pin(job: JobFolder, name: str) -> dict[str, Any]:
    from grpo_core.planning.pinning import pin_model

    return pin_model(name).model_dump()


def prepare(
    job: JobFolder,
    run: str,
    config: dict[str, Any],
    model: dict[str, Any],
    will_train: bool = True,
    cache: str | None = None,
) -> None:
    with quick_imports():
        from grpo_core.planning.planner import prepare_run

    settings, source = Config.model_validate(config), ModelSource.model_validate(model)
    prepare_run(RunFolder(Path(run)), settings, source, will_train=will_train, cache=Path(cache) if cache else None)


def train(job: JobFolder, run: str, plan: dict[str, Any], urls: Sequence[str] = (), selects: bool = False) -> None:
    with quick_imports():
        from grpo_core.trainer import build_trainer
        from grpo_core.world import World

    planned = Plan.model_validate(plan)
    world = World.join(job.store, planned.device, planned.config.parallel.sequence)
    build_trainer(RunFolder(Path(run)), planned, world, urls, selects=selects).train(job.stop_request.exists)


def evaluate(
    job: JobFolder, run: str, plan: dict[str, Any], checkpoint: str, baseline: dict[str, Any], urls: Sequence[str] = ()
) -> str:
    with quick_imports():
        from grpo_core import evaluation
        from grpo_core.world import World

    folder, planned = RunFolder(Path(run)), Plan.model_validate(plan)
    examination = evaluation.Examination(folder, planned, World.join(job.store, planned.device), urls)
    candidate = str(examination.choose(Path(checkpoint)))
    examination.compare(ModelSource.model_validate(baseline), ModelSource(name=candidate))
    return candidate


def compare(
    job: JobFolder,
    run: str,
    plan: dict[str, Any],
    baseline: dict[str, Any] | None,
    candidate: dict[str, Any],
    urls: Sequence[str] = (),
) -> None:
    with quick_imports():
        from grpo_core.evaluation import Examination
        from grpo_core.world import World

    folder, planned = RunFolder(Path(run)), Plan.model_validate(plan)
    examination = Examination(folder, planned, World.join(job.store, planned.device), urls)
    examination.compare(
        ModelSource.model_validate(baseline) if baseline else None, ModelSource.model_validate(candidate)
    )


def merge(job: JobFolder, adapter: str, folder: str) -> None:
    with quick_imports():
        from grpo_core.exporting import base_of, merge_adapter

    merge_adapter(base_of(Path(adapter)), Path(adapter), Path(folder))
