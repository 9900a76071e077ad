"""The server that a run starts for itself."""

import sys

import pytest

from grpo_core.files import read_json, read_lines
from tests.support.flows import LEARNS
from tests.support.processes import PATIENCE, grpo, listening_addresses, start, wait_for
from tests.support.project import metrics

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("processes")]


def test_the_flow_learns_through_a_server_that_is_killed_on_the_way(project, processes):
    project.write_sums(120)
    settings = "rollout.engine=vllm_server", "guard.retries=1", "train.save_every=2"
    process, run = start("run", "job.yaml", "--run-dir=run", *LEARNS, *settings, cwd=project.path), project.run_folder()
    wait_for(lambda: len(metrics(run)) >= 3 or process.poll() is not None)
    assert listening_addresses(processes()) == {"127.0.0.1"}
    (server,) = [p for p in processes() if p.cmdline()[:3] == [sys.executable, "-m", "vllm.entrypoints.cli.main"]]
    family = server.children(recursive=True)
    server.kill()
    wait_for(lambda: not set(family) & set(processes()), seconds=10)

    stdout, stderr = process.communicate(timeout=2 * PATIENCE)
    assert (process.returncode, stderr) == (0, "")
    assert "the rollout server was killed by SIGKILL" in stdout
    assert sorted(path.name for path in run.logs.glob("rollout-*")) == ["rollout-1.log", "rollout-2.log"]
    assert [line["step"] for line in metrics(run)] == list(range(1, 16))
    assert max(line["logprob_gap"] for line in read_lines(run.metrics)) < 1e-3
    assert read_json(run.result)["promoted"]
    assert "local engine" not in stdout


def test_a_server_that_dies_at_start_up_is_quoted(project):
    settings = "rollout.engine=vllm_server", "rollout.vllm.block_size=many"
    done = grpo("train", "job.yaml", "--run-dir=run", *settings, cwd=project.path)
    assert done.returncode == 1
    assert "the rollout server exited with status 2 while it started" in done.stderr
    assert "--block-size" in done.stderr.splitlines()[0]
    assert read_json(project.run_folder().failure)["log"].endswith("rollout-1.log")
