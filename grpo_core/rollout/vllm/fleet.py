"""The servers of a run, as rank 0 sees them. One that fails is left out, for as long as another remains."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import TypeVar

from grpo_core import progress
from grpo_core.planning.plan import Plan
from grpo_core.rollout.vllm.client import Server, ServerError
from grpo_core.rollout.vllm.settings import TOKEN_VARIABLE

T = TypeVar("T")

_STRAGGLER_SECONDS = 30  # How long the others may take once one server is ready.


def in_background(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread cannot block the exit of the process."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def result_of(future: Future[T], meanwhile: Callable[[], None] = progress.tick) -> T:
    """Only for work with deadlines of its own: those name the server, where a stall would name this rank."""
    while not futures.wait([future], timeout=0.2).done:
        meanwhile()
    return future.result()


class Fleet:
    def __init__(self, urls: Sequence[str], plan: Plan, notice: Callable[[str], None] = progress.notice) -> None:
        self._plan, self._notice, self._is_external = plan, notice, bool(plan.config.rollout.urls)
        token = os.environ.get(TOKEN_VARIABLE, "").strip() if self._is_external else None
        self.servers = [Server(url, plan.config.guard.stall_seconds, token) for url in urls]

    async def check(self) -> None:
        """Wait for the servers to be ready, and check them. The supervisor judges the start of one that it manages."""
        deadline = time.monotonic() + (self._plan.config.guard.stall_seconds if self._is_external else math.inf)

        async def check_when_ready(server: Server) -> None:
            nonlocal deadline
            has_told = not self._is_external
            while True:
                try:
                    await server.check(self._plan)
                    deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
                    return
                except ServerError as error:
                    if time.monotonic() > deadline:
                        raise
                    if not has_told:
                        has_told = True
                        self._notice(f"{error}. Waiting for it.")
                await asyncio.sleep(0.5)

        await self.each(check_when_ready)

    async def each(self, action: Callable[[Server], Awaitable[object]]) -> None:
        async def attempt(server: Server) -> None:
            try:
                await action(server)
            except ServerError as error:
                self.servers.remove(server)
                if not self.servers:
                    raise
                self._notice(f"{str(error).rstrip('.')}. Its work moves to the other servers.")

        await asyncio.gather(*map(attempt, list(self.servers)))

    def on_each(self, action: Callable[[Server], Awaitable[object]]) -> None:
        result_of(in_background(lambda: asyncio.run(self.each(action))))
