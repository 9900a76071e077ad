"""The guards around one plain process. tests/guards has them around torchrun and the real trainer."""

import os
import socket
import time
from pathlib import Path

import pytest

from infra.process import diagnosis, local_attempt, watchdog
from infra.servers.rollout import RolloutServer
from tests.support.processes import PATIENCE, wait_for
from tests.support.supervising import Supervised

pytestmark = [pytest.mark.ci, pytest.mark.usefixtures("processes")]


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ("raises", "crash", "ValueError: the marked fault"),
        ("is_killed", "crash", "killed by SIGKILL (signal 9). Unless someone sent it, the likely cause is running out"),
        ("segfaults", "crash", "killed by SIGSEGV"),
        ("exits_quietly", "crash", "exited with status 0 before its work was done"),
        ("runs_out_of_memory", "memory", "CUDA out of memory"),
        ("fills_the_disk", "fatal", "The disk is full"),
        ("sleeps", "stall", "stalled: no progress"),
        ("spins", "stall", "stalled: no progress"),
        ("is_stopped", "stall", "the process is stopped"),
    ],
)
def test_a_fault_is_named_with_its_step_and_phase(tmp_path, fault, kind, cause):
    failure = Supervised(tmp_path, stall_seconds=1).failure(fault=fault)
    assert (failure.kind, failure.stage, failure.step, failure.phase) == (kind, "train", 2, "update")
    assert cause in failure.cause
    if fault in ("sleeps", "spins"):
        assert f"in {fault}" in failure.stack


def test_a_kill_that_the_kernel_counts_is_out_of_memory(tmp_path, monkeypatch):
    assert diagnosis.oom_kills() >= 0
    monkeypatch.setattr(local_attempt, "oom_kills", iter([4, 5]).__next__)
    assert Supervised(tmp_path).failure(fault="is_killed").kind == "memory"


def test_slow_work_that_advances_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_TRANSFER_ALLOWANCE", 1)
    assert Supervised(tmp_path, stall_seconds=1.5).run(pause=4) == "done"
    assert Supervised(tmp_path, stall_seconds=1.5).run("downloads", seconds=5) == "done"


@pytest.mark.parametrize("fault", ["raises", "is_killed", "sleeps"])
def test_crashes_and_stalls_are_retried(tmp_path, fault):
    job = Supervised(tmp_path, stall_seconds=1, retries=3)
    assert job.run(fault=fault, marker=str(tmp_path / "once")) == "done"
    assert job.attempts() == 2


def test_retries_run_out(tmp_path):
    job = Supervised(tmp_path, retries=2)
    assert job.failure(fault="raises").attempt == job.attempts() == 3


def test_interruptions_cost_no_retry_until_five_bring_no_new_step(tmp_path):
    job = Supervised(tmp_path, is_whole=lambda _: False)
    assert "That is 5 times with no new step" in job.failure().cause
    assert job.attempts() == 1 + 5


@pytest.mark.parametrize(("error", "kind"), [("InputError", "input"), ("RewardError", "fatal")])
def test_what_cannot_go_better_is_not_retried(tmp_path, error, kind):
    job = Supervised(tmp_path, retries=2)
    assert (job.failure("refuses", error=error).kind, job.attempts()) == (kind, 1)


@pytest.mark.parametrize("fault", ["blocks_exit", "aborts_at_exit"])
def test_a_bad_exit_is_reported_and_the_work_is_used(tmp_path, fault):
    job = Supervised(tmp_path, stall_seconds=1)
    assert job.run(fault=fault) == "done"
    assert "Teardown failed" in job.notices.texts[0]


def test_a_process_that_has_to_be_killed_leaves_no_shared_memory(tmp_path):
    failure = Supervised(tmp_path, stall_seconds=1).failure(fault="holds_shared_memory spins")
    name = Path(failure.log).read_text().split()[0]
    assert name.startswith("psm_")
    assert not Path("/dev/shm", name).exists()


def test_a_daemon_does_not_outlive_a_job_that_succeeds(tmp_path, processes):
    assert Supervised(tmp_path).run(fault="leaves_a_disguised_daemon") == "done"
    assert processes() == []


@pytest.mark.parametrize(
    ("script", "kind", "cause"),
    [
        (
            "echo ValueError: first; echo RuntimeError: later; exit 3",
            "crash",
            "status 3 while it started: ValueError: f",
        ),
        ("echo loading; sleep 600", "stall", "stalled while it started: no progress for 1 s\nIts log ends:\n  loading"),
    ],
)
def test_a_server_that_fails_to_start_ends_the_job_and_is_started_afresh(tmp_path, monkeypatch, script, kind, cause):
    monkeypatch.setattr(watchdog, "_TRANSFER_ALLOWANCE", 0)
    monkeypatch.setattr(RolloutServer, "_command", lambda *_: ["/bin/sh", "-c", script])
    server = RolloutServer({}, os.environ, tmp_path, [])
    failure = Supervised(tmp_path, service=server, stall_seconds=1, retries=1).failure(pause=600)
    assert (failure.kind, failure.log) == (kind, str(tmp_path / "rollout-2.log"))
    assert cause in failure.cause


def test_a_server_that_closes_its_port_and_never_exits_has_failed(tmp_path, monkeypatch):
    monkeypatch.setattr("infra.servers.rollout.is_healthy", lambda url, timeout: True)
    monkeypatch.setattr("infra.servers.rollout._HEALTH_CHECK_SECONDS", 0.05)
    monkeypatch.setattr("infra.servers.rollout._EXIT_SECONDS", 0)
    monkeypatch.setattr(RolloutServer, "_command", lambda *_: ["/bin/sh", "-c", "sleep 600"])
    server = RolloutServer({}, os.environ, tmp_path, [])
    server.start()
    with socket.create_server(("127.0.0.1", int(server.url.rpartition(":")[2]))):
        for _ in range(5):
            assert server.failure(PATIENCE) is None
            time.sleep(0.06)
    assert "closed its port and did not exit" in wait_for(lambda: server.failure(PATIENCE), seconds=30).cause


def test_a_server_that_dies_is_started_again_at_its_address_a_limited_number_of_times(tmp_path, monkeypatch):
    monkeypatch.setattr("infra.servers.rollout.is_healthy", lambda url, timeout: True)
    monkeypatch.setattr("infra.servers.rollout._EXIT_SECONDS", PATIENCE)
    script = f"until rm {tmp_path}/die 2>/dev/null; do sleep 0.02; done; echo ValueError: marked; exit 3"
    monkeypatch.setattr(RolloutServer, "_command", lambda *_: ["/bin/sh", "-c", script])
    notices = []
    server = RolloutServer({}, os.environ, tmp_path, [], restarts=1, notice=notices.append)
    addresses = server.start()
    try:
        for is_over in (lambda: server.failure(PATIENCE) is None and notices, lambda: server.failure(PATIENCE)):
            wait_for(lambda: server.failure(PATIENCE) is None and server.is_ready)
            assert server.start() == addresses
            (tmp_path / "die").touch()
            failure = wait_for(is_over)
    finally:
        server.stop()
    assert len(notices) == 1 and "status 3: ValueError: marked" in notices[0]
    assert failure.log == str(tmp_path / "rollout-2.log")
