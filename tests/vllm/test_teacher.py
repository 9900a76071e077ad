"""A stock `vllm serve` as the teacher."""

import pytest

from grpo_core.errors import InputError
from infra.servers.prefect_and_mlflow import free_port
from tests.support import tiny
from tests.support.project import SUPPORT, metrics, tensors
from tests.vllm.test_managed import vllm_serve

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def server(vllm_model):
    with vllm_serve(vllm_model(seed=1), "--max-model-len=400") as url:
        yield url


def test_a_server_teaches_what_its_model_does(project, server, vllm_model):
    job = (
        "train.max_grad_norm=0",
        f"rollout.agent={SUPPORT}/programs.py:branching_in_turn",
        "rollout.max_episode_tokens=300",
    )
    served = project.train(*job, f"train.teacher={server}/v1", run="served")
    held = project.train(*job, f"train.teacher={vllm_model(seed=1)}", run="held")
    assert metrics(served)[0]["teacher_kl"] == pytest.approx(metrics(held)[0]["teacher_kl"], rel=1e-3)
    assert metrics(served)[0]["teacher_kl"] > 0.1
    assert tiny.relative_error(tensors(served.optimizer / "step-2"), tensors(held.optimizer / "step-2")) < 1e-3


def test_a_server_that_does_not_fit_is_refused(project, server, monkeypatch):
    with pytest.raises(InputError, match=r"takes 400 tokens. Start it with --max-model-len 465"):
        project.prepare(f"train.teacher={server}", "rollout.max_new_tokens=400")
    with pytest.raises(InputError, match=r"cannot be reached.* Start it with `vllm serve`"):
        project.prepare(f"train.teacher=http://127.0.0.1:{free_port(0)}")
    monkeypatch.setattr(tiny, "TOKENS", [*tiny.TOKENS[:4], *reversed(tiny.TOKENS[4:])])
    other = tiny.save(tiny.model(), project.path / "other")
    with pytest.raises(InputError, match="whose tokenizer differs from the policy's"):
        project.prepare(f"train.teacher={server}", f"model={other}")
