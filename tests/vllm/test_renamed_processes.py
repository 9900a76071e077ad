"""vLLM and SGLang rename the processes that hold their GPUs, which can wipe the mark by which those are found."""

import os
import signal
import sys

import psutil
import pytest

from infra.process.child import Child
from tests.support.processes import wait_for

pytestmark = [pytest.mark.vllm, pytest.mark.ci]

SERVER = """
import os, setproctitle, time
if not os.fork():
    setproctitle.setproctitle("VLLM::Worker")
    print(os.getpid(), flush=True)
time.sleep(30)
"""


def test_a_renamed_process_ends_although_its_keeper_was_killed(tmp_path):
    log = tmp_path / "log"
    with Child([sys.executable, "-c", SERVER], os.environ, log) as child:
        worker = psutil.Process(int(wait_for(log.read_text)))
        os.kill(worker.parent().ppid(), signal.SIGKILL)
        wait_for(lambda: child.has_ended)
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, seconds=10)
