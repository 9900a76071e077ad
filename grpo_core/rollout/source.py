"""Where the trainer gets its scored groups. It does not know how they were sampled, or when."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from grpo_core.data.rows import RowFile, RowOrder
from grpo_core.objective.step import Objective
from grpo_core.rewards.scoring import Score, Scorer, TrainerState
from grpo_core.rollout.groups import Group, GroupSampler, score_groups
from grpo_core.rollout.stored_samples import write_samples_ahead
from grpo_core.runtime.world import World
from grpo_core.storage.plan import Plan
from grpo_core.types import Completion, Prompt
from grpo_core.utils.seeds import derive_seed
from grpo_core.utils.stopwatch import Stopwatch


@dataclass
class Rollouts:
    """A step's scored groups. Each `Group` tells the `weight_versions` that sampled it."""

    groups: list[Group]
    scores: list[list[Score]]  # By group and completion.
    metrics: dict[str, float] = field(default_factory=dict)  # What the source adds to the step's.
    # The place of each group in the step, if these are only this rank's. With None, every rank has all groups.
    slots: list[int] | None = field(default=None, kw_only=True)
    rows_without_signal: list[int] = field(default_factory=list, kw_only=True)  # Which dynamic sampling has replaced.
    replaced_rewards: dict[int, float | None] = field(default_factory=dict, kw_only=True)  # Their means, by row.

    @property
    def prompts(self) -> list[Prompt]:
        return [group.row.encoded_prompt for group in self.groups]

    @property
    def completions(self) -> list[list[Completion]]:
        return [group.completions for group in self.groups]

    @property
    def rewards(self) -> list[list[float | None]]:
        """Each completion's total reward, by group. None is unscored."""
        return [[score.total for score in group_scores] for group_scores in self.scores]

    @property
    def reward_parts(self) -> list[list[dict[str, float | None]]]:
        """What each reward gave each completion, by group."""
        return [[score.parts for score in group_scores] for group_scores in self.scores]


class RolloutSource(Protocol):
    """Both methods are collectives, and every rank gets the same groups."""

    def take(self, step: int, timer: Stopwatch) -> Rollouts:
        """Return the groups that `step` trains on, counted from 1, and note the time spent as laps of `timer`."""

    def save(self, folder: Path) -> None:
        """Write what a resume needs in order to give the same groups. `folder` becomes part of the checkpoint."""


@dataclass(frozen=True)
class OrderedSource:
    """Samples and scores the rows that the order names for each step.

    The sampler decides the rest: single-turn or multi-turn, and on-policy or a step ahead.
    """

    plan: Plan
    world: World
    rows: RowFile
    order: RowOrder
    sampler: GroupSampler
    scorer: Scorer

    def take(self, step: int, timer: Stopwatch) -> Rollouts:
        rollouts = self.sample_and_score(self.order.of_step(step), self.plan.config.seed, step, timer)
        rollouts.metrics |= self.sampler.measures()
        return rollouts

    def save(self, folder: Path) -> None:
        ahead = self.sampler.ahead()
        if ahead and self.world.is_leader:
            write_samples_ahead(ahead, folder)

    def sample_and_score(self, row_indices: Sequence[int], seed: int, step: int, timer: Stopwatch) -> Rollouts:
        """Return a scored group for each of these rows."""
        groups = self.sampler.sample([self.rows[index] for index in row_indices], seed, step)
        timer.lap("sample")
        steps_done = step - 1
        state = TrainerState(steps_done, self.plan.steps, self.plan.epochs_after(steps_done))
        scores = score_groups(groups, self.scorer, state, self.world)
        timer.lap("score")
        return Rollouts(groups, scores)


@dataclass(frozen=True)
class DynamicSamplingSource(OrderedSource):
    """Replaces groups without signal by groups of other rows (Yu et al. 2025, arXiv:2503.14476)."""

    objective: Objective  # Says which groups have no signal.

    def take(self, step: int, timer: Stopwatch) -> Rollouts:
        rollouts = self.sample_and_score(self.order.of_step(step), self.plan.config.seed, step, timer)
        first_reward = _mean_reward(rollouts)
        replaced_count = self._replace_groups_without_signal(rollouts, step, timer)
        rollouts.metrics |= self.sampler.measures()
        rollouts.metrics |= {"replaced_groups": replaced_count, "reward_before_replacing": first_reward}
        return rollouts

    def _replace_groups_without_signal(self, rollouts: Rollouts, step: int, timer: Stopwatch) -> int:
        """Change `rollouts` in place, and return how many groups were sampled for that."""
        config = self.plan.config
        used_rows = set(self.order.of_step(step))
        replaced_count = 0
        for attempt in range(config.train.dynamic_sampling):
            slots = self.objective.groups_without_signal(rollouts.completions, rollouts.rewards, rollouts.reward_parts)
            if not slots:
                break
            spare_rows = self.order.spares(step, attempt, used_rows, len(slots))
            spares = self.sample_and_score(spare_rows, derive_seed(config.seed, "again", attempt), step, timer)
            for slot, group, scores in zip(slots, spares.groups, spares.scores, strict=True):
                rollouts.groups[slot] = group
                rollouts.scores[slot] = scores
            used_rows.update(spare_rows)
            replaced_count += len(slots)
        return replaced_count


def _mean_reward(rollouts: Rollouts) -> float:
    known = [reward for rewards in rollouts.rewards for reward in rewards if reward is not None]
    return statistics.fmean(known) if known else math.nan


def open_source(
    plan: Plan,
    world: World,
    rows: RowFile,
    order: RowOrder,
    sampler: GroupSampler,
    scorer: Scorer,
    objective: Objective,
) -> RolloutSource:
    """Return the source that the plan names. It is cheap, since all state lives in the parts that it is given."""
    if plan.config.train.dynamic_sampling:
        return DynamicSamplingSource(plan, world, rows, order, sampler, scorer, objective)
    return OrderedSource(plan, world, rows, order, sampler, scorer)
