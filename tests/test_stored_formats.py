"""What earlier releases stored must go on opening. Add a folder to tests/stored for each format; never edit one."""

import shutil

import pytest

from grpo_core.run_folder import FORMAT_VERSION
from tests.support import tiny
from tests.support.project import ROOT, metrics, tensors


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_resumes(project, version):
    shutil.copytree(ROOT / f"tests/stored/format-{version}", project.path, dirs_exist_ok=True)
    trainer = project.trainer("train.steps=2")
    assert (trainer.steps_done, trainer.learner.updates) == (1, 1)
    trainer.train()
    resumed, straight = project.run_folder(), project.train("train.steps=2", run="straight")
    assert [line["reward"] for line in metrics(resumed)] == [line["reward"] for line in metrics(straight)]
    assert tiny.relative_error(*(tensors(run.optimizer / "step-2") for run in (resumed, straight))) < 1e-3
