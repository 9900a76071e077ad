"""Which groups may be sampled, and when a step can train: a state machine without threads, clocks or engines.

A step trains on the rows that the order names for it, at any lag, so timing never changes the order of the data. Every
rank keeps a scheduler, and tells it the same events.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

from grpo_core.data.rows import RowOrder
from grpo_core.utils.seeds import derive_seed

ROUNDS_FOR_FAILURES = 2  # Without a limit, rows that always fail would hold their step up for ever.

Reason = Literal["no_signal", "failed"]


@dataclass(frozen=True, order=True)
class Ticket:
    """One group to sample. Round 0 has a step's own rows, and each later round has spares for some of its slots."""

    step: int
    round: int
    position: int  # In its round.
    round_size: int
    slot: int  # In its step.
    row: int

    def sample_seed(self, run_seed: int, sample: int) -> int:
        return derive_seed(self._round_seed(run_seed), "sample", self.step, self.position, sample)

    def reward_seed(self, run_seed: int) -> int:
        return derive_seed(self._round_seed(run_seed), "reward", self.step, self.position)

    def _round_seed(self, run_seed: int) -> int:
        return derive_seed(run_seed, "again", self.round - 1) if self.round else run_seed


@dataclass(frozen=True)
class Replaced:
    """A group that gave its slot to a spare."""

    row: int
    reason: Reason


@dataclass
class StepInFlight:
    """A step that has been admitted and not yet trained on."""

    admitted_at: int  # The step that the trainer was about to take. No sample is older than that step's weights.
    tickets: list[Ticket]  # By slot.
    replaced: list[Replaced] = field(default_factory=list)
    round: int = 0
    is_settled: bool = False  # Whether it keeps the groups that it has.
    reward_before_replacing: float | None = None
    replaced_rewards: dict[int, float | None] = field(default_factory=dict)  # By row, of the groups without signal.

    @classmethod
    def admitted(cls, step: int, order: RowOrder, at: int) -> Self:
        """Return `step` with a ticket for each of its own rows."""
        rows = order.of_step(step)
        return cls(at, _tickets(step, 0, range(len(rows)), rows))


class Scheduler:
    """Admits the groups of up to `lag` steps after the one that trains next, and hands the steps over in order.

    Staleness is bounded at admission, so no group is ever too old, and none is dropped for being slow. A step's groups
    without signal are replaced in up to `rounds_for_signal` rounds.
    """

    def __init__(self, order: RowOrder, *, lag: int, last_step: int, rounds_for_signal: int = 0) -> None:
        self.steps: dict[int, StepInFlight] = {}
        self._order = order
        self._lag = lag
        self._last_step = last_step
        self._rounds_for_signal = rounds_for_signal
        self._unfinished: dict[int, set[Ticket]] = {}  # By step.

    def resume(self, stored: Mapping[int, StepInFlight]) -> list[Ticket]:
        """Take over a checkpoint's steps, and return their groups, each of which must `finish` again.

        A step that was admitted under a larger lag is left out, and so is admitted anew in its turn.
        """
        tickets = []
        for step, state in sorted(stored.items()):
            if step - state.admitted_at <= self._lag and step <= self._last_step:
                self.steps[step] = state
                self._unfinished[step] = set(state.tickets)
                tickets += state.tickets
        return tickets

    def admit(self, next_step: int) -> list[Ticket]:
        """Return the groups to start, oldest first, once the engine has the weights that `next_step` begins with."""
        furthest_step = max(next_step, min(next_step + self._lag, self._last_step))
        tickets = []
        for step in range(next_step, furthest_step + 1):
            if step not in self.steps:
                self.steps[step] = StepInFlight.admitted(step, self._order, at=next_step)
                self._unfinished[step] = set(self.steps[step].tickets)
                tickets += self.steps[step].tickets
        return tickets

    def finish(self, tickets: Iterable[Ticket]) -> None:
        """Note that these groups are sampled and scored."""
        for ticket in tickets:
            self._unfinished[ticket.step].remove(ticket)

    def steps_to_review(self) -> list[int]:
        """Return the steps whose groups have all finished, and may yet be replaced."""
        return [step for step, state in sorted(self.steps.items()) if not (state.is_settled or self._unfinished[step])]

    def replaces_for_signal(self, step: int) -> bool:
        """Return whether the next `review` of `step` replaces its groups without signal."""
        return self.steps[step].round < self._rounds_for_signal

    def review(self, step: int, *, failed: Collection[int], without_signal: Collection[int]) -> list[Ticket]:
        """Give these slots to spare rows while rounds are left, and return the groups to start. None settles `step`."""
        state = self.steps[step]
        reasons: dict[int, Reason] = {}
        if self.replaces_for_signal(step):
            reasons |= dict.fromkeys(without_signal, "no_signal")
        if state.round < max(self._rounds_for_signal, ROUNDS_FOR_FAILURES):
            reasons |= dict.fromkeys(failed, "failed")
        if not reasons:
            state.is_settled = True
            return []

        slots = sorted(reasons)
        used_rows = {group.row for group in state.tickets} | {group.row for group in state.replaced}
        spare_rows = self._order.spares(step, state.round, used_rows, len(slots))
        state.round += 1
        spares = _tickets(step, state.round, slots, spare_rows)
        for spare in spares:
            state.replaced.append(Replaced(state.tickets[spare.slot].row, reasons[spare.slot]))
            state.tickets[spare.slot] = spare
        self._unfinished[step] = set(spares)
        return spares

    def is_ready(self, step: int) -> bool:
        """Return whether `step` has all the groups that it will train on."""
        return self.steps[step].is_settled and not self._unfinished[step]

    def hand_over(self, step: int) -> StepInFlight:
        """Remove a step that `is_ready`, which makes room for another."""
        del self._unfinished[step]
        return self.steps.pop(step)

    def clear(self) -> None:
        """Forget every step. Nothing is lost, since each is admitted anew with the same rows."""
        self.steps.clear()
        self._unfinished.clear()


def _tickets(step: int, round_number: int, slots: Iterable[int], rows: list[int]) -> list[Ticket]:
    return [
        Ticket(step, round_number, position, len(rows), slot, row)
        for position, (slot, row) in enumerate(zip(slots, rows, strict=True))
    ]
