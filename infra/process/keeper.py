"""The keeper: a small process that owns one child and all that it starts, and ends them when its stdin closes.

Its stdin is a pipe from the flow, which the kernel closes however the flow dies. So cleaning up does not depend on the
flow living to do it. The keeper also inherits the run's locks, which therefore last exactly as long as the children.

It reads one JSON line that says what to run, and writes two lines: the child's pid, then its exit status. Any further
input ends the child too.
"""

import ctypes
import json
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from grpo_core.runtime.lifecycle import die_with_parent

MARKER = "GRPO_KEEPER"
# vLLM and SGLang rename their workers with setproctitle, which would otherwise overwrite what `marked` reads.
_KEEP_ENVIRONMENT = {"SPT_NOENV": "1"}
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_BEFORE_SIGKILL = 2.0


def main() -> None:
    if sys.platform == "linux":  # Orphans then become ours, whichever session they have moved to.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # A handler, since the child would inherit "ignore".
    # Unbuffered, so that `select` sees whatever follows this line.
    with os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as pipe:
        order = json.loads(pipe.readline())
    with Path(order["log"]).open("ab") as log:
        child = subprocess.Popen(
            order["command"],
            env=os.environ | _KEEP_ENVIRONMENT | {MARKER: order["marker"]},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
    _report(child.pid)
    _wait_for_child_or_flow(child.pid)

    def descendants() -> list[psutil.Process]:
        _reap(child.pid)
        children = psutil.Process().children(recursive=True)
        return children if sys.platform == "linux" else children + marked(order["marker"])

    end_all(descendants)
    os._exit(0)


def _wait_for_child_or_flow(child_pid: int) -> None:
    while True:
        status = _reap(child_pid)
        if status is not None:
            _report(status)
            return
        readable, _, _ = select.select([sys.stdin], [], [], 0.1)
        if readable:
            return


def _report(number: int) -> None:
    with suppress(OSError):  # The flow may be gone.
        os.write(1, b"%d\n" % number)


def _reap(child_pid: int) -> int | None:
    """Collect every process of ours that has ended, and return the child's status if it is among them."""
    child_status = None
    with suppress(ChildProcessError):
        while True:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                break
            if pid == child_pid:
                child_status = os.waitstatus_to_exitcode(wait_status)
    return child_status


def marked(marker: str, variable: str = MARKER) -> list[psutil.Process]:
    """Find a keeper's descendants by the mark in their environment, for when they cannot be found as its children."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid() and process.environ().get(variable) == marker:
                found.append(process)
    return found


def end_all(find: Callable[[], list[psutil.Process]], timeout: float = math.inf) -> bool:
    """Send SIGTERM, then SIGKILL, until `find` finds nothing: a process may start another while we work.

    Return whether all were gone within `timeout` seconds.
    """
    start = time.monotonic()
    terminated: set[psutil.Process] = set()
    while processes := find():
        waited = time.monotonic() - start
        if waited > timeout:
            return False
        for process in processes:
            with suppress(psutil.Error):
                if waited > _SECONDS_BEFORE_SIGKILL * (2 if _frees_shared_memory(process) else 1):
                    process.kill()
                elif process not in terminated:
                    terminated.add(process)
                    process.terminate()
                    process.resume()
        time.sleep(0.02)
    return True


def _frees_shared_memory(process: psutil.Process) -> bool:
    """Once its parent is dead, this helper of Python's removes what the parent left in /dev/shm, as vLLM does."""
    with suppress(psutil.Error):
        return any(word.startswith("from multiprocessing.resource_tracker") for word in process.cmdline())
    return False


if __name__ == "__main__":
    main()
