"""What the benchmarks share: fresh processes, peak memory, and random models of a given shape."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from infra.environment import child_environment

_MARK = "MEASURED "
MIB = 2**20


def in_fresh_process(module: str, arguments: list[str], ranks: int = 0, more: Mapping[str, str] = {}) -> list[Any]:
    """Run a benchmark's worker in the environment of a real run, and return what its ranks reported."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    root = str(Path(__file__).parent.parent)
    environment = child_environment(ranks or 1) | dict(more)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [root, environment.get("PYTHONPATH")]))
    command = [sys.executable, *(launcher if ranks else []), "-m", module, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stdout[-3000:]}\n{done.stderr[-6000:]}")
    return [json.loads(line) for line in re.findall(f"{_MARK}(.*)", done.stdout)]


def report(**values: Any) -> None:
    os.write(1, f"{_MARK}{json.dumps(values)}\n".encode())


def memory_bytes(field: str) -> int:
    """Read a line of Linux's /proc/self/status: VmRSS now, VmHWM at its peak, RssAnon without mapped files."""
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")
