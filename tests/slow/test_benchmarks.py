"""The benchmarks keep running. Their figures mean nothing here."""

import pytest

from benchmarks import gpu_check, step_time

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("processes")]


def test_gpu_check_on_a_cpu(capsys):
    assert gpu_check.main(["--device", "cpu"]) == 0
    verdicts = [line.split()[0] for line in capsys.readouterr().out.splitlines() if not line.startswith("[")]
    assert verdicts == ["absent", "absent", "ok", "ok", "ok"] * 3 + ["ok", "ok", "figure", "figure"]


def test_step_time(project, capsys):
    step_time.main(["--workloads=sums", "--steps=1", f"--model={project.model}"])
    assert capsys.readouterr().out.splitlines()[1].startswith("sums")
