"""The curriculum: the epochs' own order, in which prompts that taught nothing are skipped for a while.

Every rank keeps one, and tells it the same events, so no layout changes what is drawn.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from grpo_core.config import Config
from grpo_core.data.rows import RowFile, RowOrder
from grpo_core.rewards.totals import mean_of_known
from grpo_core.runtime import heartbeat
from grpo_core.runtime.world import World
from grpo_core.storage.checkpoints import Checkpoint
from grpo_core.storage.pass_rates import PassRate, read_pass_rates, write_pass_rates
from grpo_core.storage.plan import Plan
from grpo_core.training.group_metrics import samples_by_group
from grpo_core.training.own_groups import OwnGroups
from grpo_core.types import Row, Sample
from grpo_core.utils.files import write_text

_POSITION_FILE = "curriculum.json"


class Visit(NamedTuple):
    """One scored group of a prompt."""

    prompt_id: str
    pass_rate: float | None
    has_signal: bool


class Drawn(BaseModel):
    """The rows of one step, and how many were skipped to find them."""

    rows: list[int]
    skipped: int
    skipped_pass_rates: list[float | None] = []


class Position(BaseModel):
    """How far the epochs have come."""

    rows_passed: int = 0
    drawn: dict[int, Drawn] = {}  # By step, for those that are not yet trained on.


class Curriculum(RowOrder):
    """After n groups in a row without signal, a prompt is skipped in 2 ** n epochs, up to `train.curriculum_skips`."""

    def __init__(
        self, rows: RowFile, config: Config, pass_rates: Mapping[str, PassRate], position: Position | None = None
    ) -> None:
        super().__init__(len(rows), config.train.prompts_per_step, config.seed, shuffle=config.data.shuffle)
        self.pass_rates = dict(pass_rates)
        self._rows = rows
        self._most_skips = config.train.curriculum_skips
        self._position = position or Position()

    def of_step(self, step: int) -> list[int]:
        """Draw the step's rows by what is known by now. Asked again, it gives the same."""
        position = self._position
        if step not in position.drawn:
            drawn = Drawn(rows=[], skipped=0)
            while len(drawn.rows) < self._prompts_per_step:
                heartbeat.tick()
                index = self._row_at(position.rows_passed)
                position.rows_passed += 1
                row = self._rows[index]
                if self._skips(row):
                    drawn.skipped += 1
                    drawn.skipped_pass_rates.append(self._pass_rate_of(row))
                else:
                    drawn.rows.append(index)
            position.drawn[step] = drawn
        return list(position.drawn[step].rows)

    def observe(self, step: int, visits: Iterable[Visit]) -> dict[str, float]:
        """Remember how the groups of a step have fared, and return its metrics."""
        for visit in visits:
            record = self.pass_rates.setdefault(visit.prompt_id, PassRate(None))
            if visit.pass_rate is not None:
                record.pass_rate = visit.pass_rate
            record.quiet_groups = 0 if visit.has_signal else record.quiet_groups + 1
            record.skips_left = self._skips_after(record.quiet_groups)
        drawn = self._position.drawn
        self._position.drawn = {later: rows for later, rows in drawn.items() if later > step}
        return self._metrics(drawn.get(step) or Drawn(rows=[], skipped=0))

    def observe_on_ranks(
        self,
        step: int,
        own: OwnGroups,
        samples: Sequence[Sample],
        replaced_rows: Sequence[int],
        world: World,
        *,
        replaced_rewards: Mapping[int, float | None] = {},
    ) -> dict[str, float]:
        """Do that, given this rank's groups, and the rows that dynamic sampling has replaced. A collective."""
        own_visits = []
        by_group = zip(own.slots, own.groups, own.scores, samples_by_group(own.groups, samples), strict=True)
        for slot, group, scores, group_samples in by_group:
            pass_rate = mean_of_known(score.total for score in scores)
            if pass_rate is not None:  # A group that nothing scored says nothing of its prompt.
                has_signal = any(sample.advantage for sample in group_samples)
                own_visits.append((slot, Visit(group.row.prompt_id, pass_rate, has_signal)))
        replaced = [
            Visit(self._rows[index].prompt_id, replaced_rewards.get(index), has_signal=False) for index in replaced_rows
        ]
        return self.observe(step, [*replaced, *(visit for _, visit in sorted(world.gather(own_visits)))])

    def save(self, model_folder: Path, state_folder: Path) -> None:
        """Write the pass rates beside the weights, and what only a resume needs beside the optimizer's state."""
        write_pass_rates(self.pass_rates, model_folder)
        state_folder.mkdir(parents=True, exist_ok=True)
        write_text(state_folder / _POSITION_FILE, self._position.model_dump_json())

    def _metrics(self, drawn: Drawn) -> dict[str, float]:
        """The step's own reward falls when solved prompts are skipped, and so cannot be compared with another's."""
        sampled_pass_rates = [self._pass_rate_of(self._rows[index]) for index in drawn.rows]
        reward = mean_of_known([*sampled_pass_rates, *drawn.skipped_pass_rates])
        return {"skipped_prompts": drawn.skipped, "reward_with_skipped": math.nan if reward is None else reward}

    def _pass_rate_of(self, row: Row) -> float | None:
        record = self.pass_rates.get(row.prompt_id)
        return record.pass_rate if record else None

    def _skips(self, row: Row) -> bool:
        record = self.pass_rates.get(row.prompt_id)
        if record is None and _is_all_or_nothing(row.columns.get("pass_rate")):
            record = PassRate(float(row.columns["pass_rate"]), quiet_groups=1, skips_left=self._skips_after(1))
            self.pass_rates[row.prompt_id] = record
        if record is None or record.skips_left <= 0:
            return False
        record.skips_left = min(record.skips_left, self._most_skips) - 1
        return True

    def _skips_after(self, quiet_groups: int) -> int:
        return min(2 ** min(quiet_groups, 16), self._most_skips) if quiet_groups else 0


def open_curriculum(plan: Plan, rows: RowFile, latest: Checkpoint | None, world: World) -> Curriculum:
    """Go on from the checkpoint, or else with what the starting model remembers. Every rank calls this."""
    position = None
    pass_rates = {}
    if world.is_leader and latest:
        pass_rates = read_pass_rates(latest.model)
        position = Position.model_validate_json((latest.optimizer / _POSITION_FILE).read_bytes())
    elif world.is_leader:
        pass_rates = read_pass_rates(Path((plan.model.adapter or plan.model).name))
    return Curriculum(rows, plan.config, *world.from_leader((pass_rates, position)))


def _is_all_or_nothing(pass_rate: object) -> bool:
    """A table may hold it as text."""
    try:
        return float(str(pass_rate)) in (0.0, 1.0)
    except ValueError:
        return False
