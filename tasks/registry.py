"""The model registry. These functions run as supervised jobs: they move whole models, and MLflow's imports torch."""

import functools
import json
from collections.abc import Callable
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException

from grpo_core import progress
from grpo_core.errors import first_line
from grpo_core.jobs import JobFolder
from grpo_core.planning.plan import ModelSource, Plan
from grpo_core.run_folder import FORMAT_VERSION, RunFolder
from infra.records import Baseline, Judged
from tasks.store import tracking_uri, without_credentials

_REQUIREMENTS = ("mlflow", "torch", "transformers", "accelerate")


def _with_client(entry: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(entry)
    def connected(job: JobFolder, **arguments: Any) -> Any:
        mlflow.set_tracking_uri(tracking_uri())
        try:
            return entry(job, mlflow.MlflowClient(), **arguments)
        except MlflowException as error:  # Its messages quote the address, with any password in it.
            raise ConnectionError(without_credentials(first_line(error))) from None

    return connected


@_with_client
def fetch_champion(job: JobFolder, client: Any, name: str) -> dict[str, Any] | None:
    progress.phase("download", f"the champion of {name}")
    version = _champion(client, name)
    if version is None:
        return None
    folder = mlflow.artifacts.download_artifacts(f"models:/{name}/{version}/model", dst_path=str(job.path / "champion"))
    return Baseline(model=ModelSource(name=folder), version=version).model_dump()


@_with_client
def register(job: JobFolder, client: Any, run: str, run_id: str) -> dict[str, Any]:
    """Safe to run again: a step of a run becomes one version, and only after its files are all stored."""
    folder = RunFolder(Path(run))
    plan, judged = Plan.read(folder), Judged.model_validate_json(folder.verdict.read_bytes())
    name, verdict = plan.config.name, judged.verdict
    progress.phase("register", name)

    versions = _versions(client, name)
    own = [v for v in versions if v.run_id == run_id and v.tags.get("step") == str(judged.step)]
    version = int((own[0] if own else _new_version(client, plan, judged, run_id)).version)
    uses = 1 + sum(v.tags.get("eval_hash") == plan.data.eval_hash and int(v.version) < version for v in versions)

    champion = _champion(client, name)
    if verdict.promoted and champion not in (judged.evaluated.baseline_version, version):
        reason = f"Version {champion} became champion during this run, and the candidate was not compared with it."
        verdict = verdict.model_copy(update={"promoted": False, "reason": reason})
    for key, value in verdict.model_dump().items():
        client.set_model_version_tag(name, version, key, value if isinstance(value, str) else json.dumps(value))
    client.set_registered_model_alias(name, "challenger", version)
    if verdict.promoted:
        client.set_registered_model_alias(name, "champion", version)
    done = {"verdict": verdict, "model_version": version, "holdout_uses": uses if verdict.gate_rows else None}
    return judged.model_copy(update=done).model_dump(mode="json")


def _champion(client: Any, name: str) -> int | None:
    try:
        version = client.get_registered_model(name).aliases.get("champion")
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return version and int(version)


def _versions(client: Any, name: str) -> list[Any]:
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    # A search leaves the tags out on some servers.
    found = client.search_model_versions(f"name = '{name}'")
    return [v if v.tags else client.get_model_version(name, v.version) for v in found]


def _new_version(client: Any, plan: Plan, judged: Judged, run_id: str) -> Any:
    candidate, verdict = judged.evaluated.candidate, judged.verdict
    has_template = any(candidate.glob("chat_template*")) and plan.config.data.chat_template
    mlflow.set_experiment(experiment_id=client.get_run(run_id).info.experiment_id)
    with mlflow.start_run(run_id):
        logged = mlflow.transformers.log_model(
            str(candidate),  # Given a folder, MLflow copies the files and loads no weights.
            name="model",
            step=judged.step,
            task="llm/v1/chat" if has_template else "llm/v1/completions",
            pip_requirements=[f"{name}=={installed_version(name).partition('+')[0]}" for name in _REQUIREMENTS],
        )
        if verdict.gate_rows:
            mlflow.log_metrics({"eval/baseline": verdict.baseline, "eval/candidate": verdict.candidate}, judged.step)
    tags = {"format_version": FORMAT_VERSION, "step": judged.step, "data_hash": plan.data.hash}
    tags |= {"eval_hash": plan.data.eval_hash, "baseline_version": judged.evaluated.baseline_version or ""}
    return client.create_model_version(
        plan.config.name, logged.model_uri, run_id, tags={k: str(v) for k, v in tags.items()}, model_id=logged.model_id
    )
