"""The benchmarks keep running. Their figures mean nothing here."""

import pytest

from benchmarks import gpu_check, step_time

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("processes")]


def test_gpu_check_on_a_cpu(capsys):
    assert gpu_check.main(["--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["absent", "absent", "ok", "ok", "ok"] * 3 + ["ok", "figure"]


def test_step_time(project, capsys):
    step_time.main(["--workloads=sums", "--steps=1", f"--model={project.model}"])
    assert capsys.readouterr().out.splitlines()[1].startswith("sums")
