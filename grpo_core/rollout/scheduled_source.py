"""The rollout source at any lag, of which synchronous training is the case of lag 0. It carries out the scheduler.

Each rank samples and scores by itself. The ranks meet whenever each has done its part of the next step, tell their
schedulers what has finished, and replace the groups that failed or have no signal, in later steps too.
"""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from grpo_core.data.rows import RowFile, RowOrder
from grpo_core.errors import EnvironmentCrashed
from grpo_core.objective.step import Objective
from grpo_core.rewards.scoring import Score, Scorer, TrainerState
from grpo_core.rewards.totals import mean_of_known
from grpo_core.rollout.groups import Group, GroupSampler, as_answers
from grpo_core.rollout.in_flight import GroupsInFlight, Scoring
from grpo_core.rollout.overrides import bypasses
from grpo_core.rollout.schedule_metrics import age_metrics, replacement_metrics
from grpo_core.rollout.scheduler import Scheduler, StepInFlight, Ticket
from grpo_core.rollout.source import Rollouts
from grpo_core.rollout.stored_schedule import read_schedule, schedule_of_samples_ahead, write_schedule
from grpo_core.runtime import heartbeat
from grpo_core.runtime.notices import notify
from grpo_core.runtime.world import World
from grpo_core.storage.checkpoints import Checkpoint
from grpo_core.storage.plan import Plan
from grpo_core.storage.run_folder import RunFolder
from grpo_core.utils.stopwatch import Stopwatch

logger = logging.getLogger(__name__)

# A few rows that always fail may well meet in one small step, so replaced groups are judged over many.
_RECENT_GROUPS = 100
_FEWEST_GROUPS_TO_JUDGE = 24


@dataclass(frozen=True)
class SourceParts:
    """What a trainer makes its source of."""

    plan: Plan
    world: World
    rows: RowFile
    order: RowOrder
    sampler: GroupSampler
    scorer: Scorer
    objective: Objective  # Says which groups have no signal.


class ScheduledSource:
    """A `RolloutSource` that gives each rank its own groups. `weight_version` tells the policy's count of updates."""

    def __init__(self, parts: SourceParts, run: RunFolder, weight_version: Callable[[], int]) -> None:
        self._parts = parts
        self._run = run
        self._weight_version = weight_version
        self._world = parts.world
        self._config = parts.plan.config
        self._scheduler = Scheduler(
            parts.order,
            lag=self._config.rollout.lag,
            last_step=parts.plan.steps,
            rounds_for_signal=self._config.train.dynamic_sampling,
        )
        start_scoring = partial(_start_scoring, parts.scorer, parts.plan)
        self._groups = GroupsInFlight(parts.rows, parts.sampler, start_scoring, self._config.seed, parts.world)
        self._interrupted: list[Ticket] = []  # Unfinished in the checkpoint, and not yet started again.
        self._next_step: int | None = None
        self._has_told_of_failure = False
        self._recent_failures: deque[str | None] = deque(maxlen=_RECENT_GROUPS)  # For each group, its cause or None.

    def take(self, step: int, timer: Stopwatch) -> Rollouts:
        if step != self._next_step:  # A caller has moved the trainer to another step.
            self.close()
        try:
            self._admit(step)
            self._work_until_ready(step, timer)
        except BaseException:
            self.close()
            raise
        self._next_step = step + 1
        return self._hand_over(step, timer)

    def save(self, folder: Path) -> None:
        """It waits for no sample and calls no reward: a group without scores gets them after a resume."""
        if not self._scheduler.steps:
            return
        heartbeat.phase("save")
        self._groups.collect()
        self._groups.send_to_owners()
        # Stored failures would fail every retry alike, long after the outage that caused them.
        groups = {
            ticket: sampled
            for ticket, sampled in self._groups.sampled.items()
            if not any(transcript.failure for transcript in sampled.group.transcripts)
        }
        with_routes = self._config.rollout.routing_replay
        write_schedule(self._scheduler.steps, groups, folder, self._run, self._world, with_routes=with_routes)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Take over what was in flight at `checkpoint`, which any layout may have saved, at any lag."""
        parts = self._parts
        stored = read_schedule(checkpoint, self._run) or schedule_of_samples_ahead(
            checkpoint, parts.rows, parts.order, parts.sampler, self._config.seed
        )
        if stored is None:
            return
        self._next_step = checkpoint.state.step + 1
        has_same_routing = stored.with_routes == self._config.rollout.routing_replay
        for ticket in self._scheduler.resume(stored.steps if has_same_routing else {}):
            if ticket not in stored.loaders:
                self._interrupted.append(ticket)
            elif self._groups.owns(ticket):
                self._groups.add(ticket, stored.loaders[ticket](ticket))
        sampled_anew = [step for step in stored.steps if step not in self._scheduler.steps and step <= parts.plan.steps]
        if sampled_anew and self._world.is_leader:
            reason = "rollout.lag is lower now" if has_same_routing else "rollout.routing_replay has changed"
            steps = ", ".join(map(str, sorted(sampled_anew)))
            notify(f"The checkpoint's samples for these steps are drawn again, since {reason}: {steps}.")

    def close(self) -> None:
        """Abort all that is in flight. A later `take` samples the same rows again."""
        self._groups.cancel()
        self._scheduler.clear()
        self._interrupted = []

    def _admit(self, step: int) -> None:
        """The weights go first: the bound holds because no sample starts under older ones."""
        heartbeat.phase("sample")
        self._parts.sampler.stream.take_weights()
        self._groups.start(sorted([*self._interrupted, *self._scheduler.admit(step)]))
        self._interrupted = []

    def _work_until_ready(self, step: int, timer: Stopwatch) -> None:
        while True:
            heartbeat.phase("sample")
            self._parts.sampler.stream.run_until(partial(self._has_done_own_part, step, timer))
            timer.lap("sample")
            self._score_all(timer)
            self._groups.send_to_owners()
            timer.lap("sample")  # It has waited for the slowest rank.
            self._score_all(timer)
            self._scheduler.finish(self._world.gather(self._groups.newly_scored()))
            for finished_step in self._scheduler.steps_to_review():
                self._review(finished_step)
            timer.lap("score")
            if self._scheduler.is_ready(step):
                return

    def _has_done_own_part(self, step: int, timer: Stopwatch) -> bool:
        """Score groups as they finish. Later steps are sampled for as long as async rewards keep this one waiting."""
        groups = self._groups
        was_sampling = groups.is_sampling(step)
        groups.collect()
        if was_sampling and groups.has_unscored:
            timer.lap("sample")
            groups.start_scoring()
            timer.lap("score")
            heartbeat.phase("sample")
        is_scoring = groups.advance_scoring()
        # With nothing left to sample, rewards are waited for outside, where the supervisor would see one hang.
        return not groups.is_sampling(step) and not (is_scoring and groups.is_sampling())

    def _score_all(self, timer: Stopwatch) -> None:
        """No scoring is left over: an async reward advances only while it is polled, and its time limits run on."""
        heartbeat.phase("score")
        self._groups.start_scoring()
        self._groups.finish_scoring()
        timer.lap("score")

    def _review(self, step: int) -> None:
        state = self._scheduler.steps[step]
        own = self._own_rollouts(state)
        assert own.slots is not None
        without_signal = []
        if self._scheduler.replaces_for_signal(step):
            without_signal = self._parts.objective.groups_without_signal_on_ranks(
                self._world, own.slots, own.completions, own.rewards, own.reward_parts
            )
            own_means = [
                (state.tickets[slot].row, mean_of_known(rewards))
                for slot, rewards in zip(own.slots, own.rewards, strict=True)
                if slot in without_signal
            ]
            state.replaced_rewards |= dict(self._world.gather(own_means))
        if self._config.train.dynamic_sampling and state.round == 0:
            rewards = self._world.gather([reward for rewards in own.rewards for reward in rewards])
            state.reward_before_replacing = mean_of_known(rewards)

        earlier_tickets = list(state.tickets)
        own_causes = [(slot, group.failure) for slot, group in zip(own.slots, own.groups, strict=True) if group.failure]
        causes = dict(self._world.gather(own_causes))
        self._check_failed_groups([causes.get(ticket.slot) for ticket in state.tickets if ticket.round == state.round])
        spares = self._scheduler.review(step, failed=causes.keys(), without_signal=without_signal)
        for spare in spares:
            self._groups.sampled.pop(earlier_tickets[spare.slot], None)
            if spare.slot in causes and self._world.is_leader:
                self._tell_of_failure(earlier_tickets[spare.slot], causes[spare.slot])
        self._groups.start(spares)

    def _check_failed_groups(self, causes: list[str | None]) -> None:
        """Spares would otherwise hide that much of the data is never trained on."""
        self._recent_failures += causes
        failures = [cause for cause in self._recent_failures if cause]
        judged_count = max(len(self._recent_failures), _FEWEST_GROUPS_TO_JUDGE)
        max_failed_share = self._config.rollout.max_failed_share
        if len(failures) > max_failed_share * judged_count:
            raise EnvironmentCrashed(
                f"{failures[0]}. That is the first cause; every episode failed in {len(failures)} of the last "
                f"{len(self._recent_failures)} groups, and rollout.max_failed_share is {max_failed_share:g}"
            )

    def _tell_of_failure(self, ticket: Ticket, cause: str) -> None:
        """The group is in no step's lines, so only this keeps its cause."""
        origin = self._parts.rows[ticket.row].origin
        message = f"Step {ticket.step}: every episode of {origin} failed, so another row takes its place: {cause}"
        if self._has_told_of_failure:
            logger.warning(message)
        else:
            notify(f"{message}. Further such groups are in the log, and in the metric replaced_groups/failed.")
        self._has_told_of_failure = True

    def _own_rollouts(self, state: StepInFlight) -> Rollouts:
        tickets = [ticket for ticket in state.tickets if self._groups.owns(ticket)]
        own = [self._groups.sampled[ticket] for ticket in tickets]
        scores = [sampled.scores for sampled in own if sampled.scores is not None]
        return Rollouts([sampled.group for sampled in own], scores, slots=[ticket.slot for ticket in tickets])

    def _hand_over(self, step: int, timer: Stopwatch) -> Rollouts:
        state = self._scheduler.hand_over(step)
        rollouts = self._own_rollouts(state)
        for ticket in state.tickets:
            self._groups.sampled.pop(ticket, None)

        metrics = self._parts.sampler.measures()
        metrics["trainer_idle_seconds"] = max(timer.seconds["sample"] - metrics.get("sync_seconds", 0.0), 0.0)
        metrics |= replacement_metrics(state, self._config)
        if self._config.rollout.lag:
            metrics["lag"] = step - state.admitted_at
            metrics |= age_metrics(rollouts.groups, self._weight_version(), self._config, self._world)
        rollouts.metrics = metrics
        rollouts.rows_without_signal = [group.row for group in state.replaced if group.reason == "no_signal"]
        rollouts.replaced_rewards = state.replaced_rewards
        return rollouts


def _start_scoring(scorer: Scorer, plan: Plan, group: Group, step: int) -> Scoring:
    """Rewards are told of the step that will train on the group, so what they see does not depend on timing."""
    steps_done = step - 1
    state = TrainerState(steps_done, plan.steps, plan.epochs_after(steps_done))
    if not bypasses(scorer, "start", by=["score"]):
        return scorer.start(as_answers(group), state)
    scored: Future[list[Score]] = Future()
    scored.set_result(scorer.score([as_answers(group)], state)[0])
    return scored
