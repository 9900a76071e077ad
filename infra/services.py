"""The embedded Prefect server of `grpo run`.

Prefect's own temporary server outlives a killed flow, and dies of the flow's Ctrl-C before it can record it. This is
the same application under a keeper.
"""

import fcntl
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import httpx

from grpo_core.errors import GrpoError
from infra.child import Child
from infra.environment import child_environment, grpo_home
from infra.signals import stop_request

_START_SECONDS = 300


@contextmanager
def prefect_api() -> Iterator[Callable[[], None]]:
    """Point this process at a Prefect API. Call what is yielded to wait for it, after other slow start-up work."""
    if os.environ.get("PREFECT_API_URL"):
        yield lambda: None
        return
    home = grpo_home() / "prefect"
    home.mkdir(parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}/api", home / "server.log"
    os.environ.update(
        PREFECT_HOME=str(home),
        PREFECT_SERVER_MEMO_STORE_PATH=str(home / "memo_store.toml"),  # Its default ignores PREFECT_HOME.
        PREFECT_API_URL=url,
    )
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(
            filter(None, [os.environ.get(name) or os.environ.get(name.swapcase()), "127.0.0.1"])
        )
    command = [sys.executable, "-m", "uvicorn", "--factory", "prefect.server.api.server:create_app"]
    command += ["--host=127.0.0.1", f"--port={port}", "--log-level=error", "--lifespan=on"]
    temporary = {"PREFECT_UI_ENABLED": "0", "PREFECT__SERVER_EPHEMERAL": "1", "PREFECT__SERVER_FINAL": "1"}

    with (home / "start.lock").open("w") as starting:
        fcntl.flock(starting, fcntl.LOCK_EX)  # Two servers must not create the database at once.
        with Child(command, child_environment() | temporary, log) as server:

            def wait_until_ready() -> None:
                deadline = time.monotonic() + _START_SECONDS
                while not is_healthy(url):
                    stop_request.check()
                    if server.has_ended or time.monotonic() > deadline:
                        raise GrpoError(f"The embedded Prefect server did not start. See {log}.")
                    time.sleep(0.2)
                fcntl.flock(starting, fcntl.LOCK_UN)

            yield wait_until_ready


def is_healthy(url: str, timeout: float = 5) -> bool:
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False, verify=False, timeout=timeout).is_success
    return False
