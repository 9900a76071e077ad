"""Whole runs on several nodes, sampling from real vLLM on another."""

import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from grpo_core.rollout.local import LocalEngine
from grpo_core.utils.files import read_json, read_lines
from tests.cluster.network import Network
from tests.support import tiny
from tests.support.flows import LEARNS
from tests.support.processes import GRPO, PATIENCE, finish, start, wait_for
from tests.support.project import SUPPORT, Project, metrics, tensors
from tests.support.through_generate import sample_through_generate

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("processes")]

_READ_METRICS = (
    "import sys, urllib.request as u; print(u.build_opener(u.ProxyHandler({})).open(sys.argv[1]).read().decode())"
)


@pytest.fixture
def project(tmp_path, model_folder, monkeypatch):
    pytest.importorskip("vllm", reason="needs the environment of make test-cluster")
    monkeypatch.setenv("GRPO_HOME", str(tmp_path / "home"))
    return Project(tmp_path, model_folder(head_dim=32, tie_word_embeddings=True))


@pytest.fixture
def network():
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    with Network(["alder", "birch", "server"]).built() as built:
        yield built


def test_the_whole_flow_on_slurm(project, slurm):
    project.write_sums(120)
    settings = "launcher=slurm", "slurm.gpus=0", "parallel.nodes=2", "rollout.engine=vllm_server", "train.lora=true"
    process = start("run", "job.yaml", "--run-dir=run", *LEARNS, *settings, "train.steps=8", cwd=project.path)
    stdout, stderr = process.communicate(timeout=2 * PATIENCE)
    assert (process.returncode, stderr) == (0, "")
    assert re.findall(r"Slurm job \d+ is ([\w-]+)", stdout) == ["rollout-1", "train-1", "evaluate-1"]
    assert "step 8/8" in stdout
    run = project.run_folder()
    result = read_json(run.result)
    assert result["model_version"] == 1 and result["candidate"] > result["baseline"]
    assert max(line["logprob_gap"] for line in metrics(run)) < 1e-3
    assert "CANCELLED" not in slurm.call("squeue", "-h", "-tall", "-o%T", "--name=tiny-rollout-1,tiny-evaluate-1")


def test_two_nodes_give_one_process_gradient_and_survive_a_partition_on_one(project, network, monkeypatch, request):
    def on(host, *arguments, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            [*network.on(host), GRPO, *arguments], cwd=project.path, env=os.environ | variables, **pipes
        )

    monkeypatch.setenv("CUES", str(project.path))
    run = project.run_folder()
    hold = project.write("hold-3", "")
    url = f"http://{network.address('server')}:8000"
    server = on("server", "rollout", "job.yaml", f"rollout.host={network.address('server')}")
    request.addfinalizer(lambda: (server.terminate(), server.communicate(timeout=PATIENCE)))
    shared = f"rewards={SUPPORT}/rewards.py:low_ids_on_record", "train.steps=3", "train.save_every=1"
    shared += "train.max_grad_norm=0", "train.beta=0.1"
    train = "train", "job.yaml", "--run-dir=run", *shared, f"rollout.urls={url}", "guard.link_seconds=8"
    assert any(line.startswith("Ready") for line in server.stdout), finish(server)
    first = on("alder", *train, "parallel.nodes=2", "--node-rank=0", f"--rendezvous={network.address('alder')}:29500")
    second = on("birch", *train, PET_NNODES="2", PET_NODE_RANK="1", PET_MASTER_ADDR=network.address("alder"))

    def scored():
        return list(read_lines(project.path / "scored.jsonl"))

    def answered_requests():
        command = [*network.on("server"), sys.executable, "-c", _READ_METRICS, f"{url}/metrics"]
        told = subprocess.check_output(command, text=True)
        return sum(map(float, re.findall(r"^vllm:request_success_total\S* (\S+)", told, re.MULTILINE)))

    # The rank that is held first may keep the other from scoring, since they meet while they wait for samples.
    wait_for(lambda: any(line["step"] == 3 for line in scored()) or first.poll() is not None)
    assert first.poll() is None, finish(first)
    assert {line["rank"] for line in scored()} == {"0", "1"}
    wait_for(lambda: answered_requests() >= 3 * 8)
    assert answered_requests() == 3 * 8

    network.cut("birch")
    cut_at = time.monotonic()
    hold.unlink()
    first = finish(first)
    second = finish(second)
    assert time.monotonic() - cut_at < 8 + 15
    assert (first.returncode, second.returncode) == (1, 1)
    assert "at host birch, rank 1, step " in first.stderr and "the link to it is cut" in first.stderr
    assert "This node's processes were ended" in second.stderr
    moments = {2: tensors(run.optimizer / "step-2")}

    resumed = finish(on("alder", *train))
    assert resumed.returncode == 0, resumed.stderr
    moments[3] = tensors(run.optimizer / "step-3")

    sampled = {(line["step"], line["prompt"]): line["ids"] for line in scored()}
    trainer = project.trainer(*shared, run="alone")

    def replay(engine, requests, sampling):
        step = trainer.steps_done + 1
        rows = [trainer.rows[index] for index in trainer.order.of_step(step)]
        return [tiny.completion(ids) for row in rows for ids in sampled[step, row.text]]

    monkeypatch.setattr(LocalEngine, "generate", replay)
    sample_through_generate(trainer)
    trainer.train()
    for step, found in moments.items():
        expected = tensors(project.run_folder("alone").optimizer / f"step-{step}")
        assert tiny.relative_error(found, expected) < 1e-3
