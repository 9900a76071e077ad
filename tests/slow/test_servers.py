"""The flow against a team's own Prefect and MLflow servers."""

import os
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
from mlflow import MlflowClient

from grpo_core.files import read_json, read_lines
from infra.child import Child
from tests.support.flows import LEARNS
from tests.support.processes import grpo, wait_for

pytestmark = pytest.mark.slow


def answers(url):
    with suppress(httpx.HTTPError):
        return httpx.get(url, trust_env=False).is_success


@pytest.fixture
def servers(tmp_path, monkeypatch, processes):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = first.getsockname()[1], second.getsockname()[1]
    prefect, mlflow = f"http://127.0.0.1:{ports[0]}/api", f"http://127.0.0.1:{ports[1]}"
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    monkeypatch.setenv("PREFECT_SERVER_MEMO_STORE_PATH", str(tmp_path / "prefect/memo.toml"))
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("PREFECT_API_URL", prefect)
    stores = f"--backend-store-uri=sqlite:///{tmp_path}/team.db", f"--artifacts-destination={tmp_path}/artifacts"
    commands = {"prefect": ["server", "start", "--no-ui"], "mlflow": ["server", "--workers=1", *stores]}
    with ExitStack() as stack:
        for (name, arguments), port in zip(commands.items(), ports, strict=True):
            command = [str(Path(sys.executable).with_name(name)), *arguments, "--host=127.0.0.1", f"--port={port}"]
            stack.enter_context(Child(command, os.environ, tmp_path / f"{name}.log"))
        wait_for(lambda: answers(f"{prefect}/health") and answers(f"{mlflow}/health"))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow)
        yield prefect, MlflowClient(mlflow)


def test_a_failure_a_promotion_and_a_challenger(project, servers):
    prefect, mlflow = servers
    project.write_sums(120)

    def run(folder, *overrides):
        done = grpo("run", "job.yaml", f"--run-dir={folder}", *LEARNS, *overrides, cwd=project.path)
        result = read_json(project.run_folder(folder).result)
        state = httpx.get(f"{prefect}/flow_runs/{result['flow_run_id']}", trust_env=False).json()["state_type"]
        return done, result, (done.returncode, state, mlflow.get_run(result["mlflow_run_id"]).info.status)

    project.write("broken.py", "def reward(**_): raise KeyError('the marked fault')")
    done, _, outcome = run("first", "rewards=broken.py:reward")
    assert outcome == (1, "FAILED", "FAILED")
    assert done.stderr.startswith("error: The train stage failed at rank 0, step 1, phase score")
    assert "KeyError: 'the marked fault'" in done.stderr.splitlines()[0]
    assert mlflow.search_registered_models() == []

    _, first, outcome = run("first", "train.lora=true")
    assert (outcome, first["promoted"]) == ((0, "COMPLETED", "FINISHED"), True)
    assert not project.run_folder("first").failure.exists()

    # Out of time: it evaluates what it has, against the champion, whose run folder is no help.
    project.run_folder("first").path.rename(project.path / "moved")
    endless = "train.steps=1000000", "train.learning_rate=0", "guard.max_hours=0.001", "guard.grace_seconds=200"
    done, second, outcome = run("second", *endless)
    assert outcome == (0, "COMPLETED", "FINISHED")
    assert "Training stopped at guard.max_hours" in done.stdout
    assert (second["baseline"], second["promoted"], second["holdout_uses"]) == (first["candidate"], False, 2)
    assert second["step"] == len(list(read_lines(project.run_folder("second").metrics)))
    assert {alias: int(v) for alias, v in mlflow.get_registered_model("tiny").aliases.items()} == {
        "champion": 1,
        "challenger": 2,
    }
