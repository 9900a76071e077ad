"""The GRPO loop: take scored groups, weigh them, update. `assembly.build_trainer` puts its parts together."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

from grpo_core.data.rows import RowFile, RowOrder
from grpo_core.episodes.failures import check_failed_share
from grpo_core.objective.schedule import learning_rate
from grpo_core.rewards.scoring import Scorer
from grpo_core.rollout.default_source import DefaultSource
from grpo_core.rollout.groups import GroupSampler
from grpo_core.rollout.scheduled_source import SourceParts
from grpo_core.rollout.source import RolloutSource
from grpo_core.runtime import heartbeat
from grpo_core.runtime.world import World
from grpo_core.storage.checkpoints import Checkpoint
from grpo_core.storage.plan import Plan
from grpo_core.training.callbacks import Callbacks
from grpo_core.training.curriculum import Curriculum
from grpo_core.training.curve import Curve
from grpo_core.training.kl_in_reward import samples_to_train_on
from grpo_core.training.learner import Learner
from grpo_core.training.metrics import StepLog
from grpo_core.training.own_groups import OwnGroups
from grpo_core.training.profiling import profiled
from grpo_core.training.recording import record_step
from grpo_core.training.recovery import CollapseWatch
from grpo_core.training.saving import Saver
from grpo_core.training.utilization import gpu_metrics
from grpo_core.utils.stopwatch import Stopwatch


@dataclass
class Trainer:
    """One rank's view of a run. Every rank makes the same calls."""

    plan: Plan
    world: World
    rows: RowFile
    order: RowOrder
    sampler: GroupSampler
    scorer: Scorer
    learner: Learner
    log: StepLog
    saver: Saver
    steps_done: int
    rate_checkpoint: Callable[[int], None] = lambda step: None  # Scores a saved step on held-out rows.
    source: RolloutSource | None = None  # By default the plan's, made of `rows`, `order`, `sampler` and `scorer`.
    callbacks: Callbacks = field(default_factory=Callbacks)
    curve: Curve | None = None
    watch: CollapseWatch | None = None
    has_stop_reason: Callable[[int], bool] = lambda step: False  # Whether the run ends early there. A collective.
    rate_scale: float = 1.0  # Below 1 after a collapse.
    is_returning: bool = False  # Whether the weights were restored after a collapse, and are yet to be saved.
    default_source: DefaultSource = field(default_factory=DefaultSource, kw_only=True)  # Has the steps in flight.
    curriculum: Curriculum | None = field(default=None, kw_only=True)  # If there is one, it is also the `order`.

    def train(self, stop_requested: Callable[[], bool] = lambda: False) -> None:
        """Train to the planned step, or to the first step boundary after a stop is requested. Either way, save.

        If `watch` notices a collapse, end unsaved: the next trainer on this run goes on from the last good checkpoint.
        However it ends, no checkpoint is still being written when this returns.
        """
        with closing(self.default_source):
            try:
                self._train(stop_requested)
            except BaseException:
                self.saver.finish_alone()  # A fault in this step must not cost the steps before the last save.
                raise
        self.callbacks.raise_failure()

    def resume_rollouts(self, checkpoint: Checkpoint) -> None:
        """Go on with the groups that were in flight at `checkpoint`. Call it before the first step."""
        self._source()
        self.default_source.resume(checkpoint)

    def step(self) -> dict[str, Any]:
        """Take the next step, and log it. Return its line of metrics; on other ranks than the leader, nothing."""
        step = self.steps_done + 1
        is_profiled = self.world.is_leader and step in self.plan.config.train.profile_steps
        with profiled(step, self.log.folder) if is_profiled else nullcontext():
            line = self._take_step(step)
        self.steps_done = step
        self.callbacks.after_step(step, line)
        return line

    def _train(self, stop_requested: Callable[[], bool]) -> None:
        is_finished = self._take_up()
        while not is_finished:
            metrics = self.step()
            self._tell_of_checkpoint(self.saver.poll())
            if self.watch and self.watch.has_collapsed(self.steps_done, metrics, self._await_save):
                self._await_samples_ahead()
                break
            if self.world.any(stop_requested()):  # There may be little time left, so nothing is scored.
                self._save()
                break
            is_finished = self._save_and_score()
        self._await_save()

    def _take_up(self) -> bool:
        """Do what an earlier attempt may have left undone at this step. Return whether the run is finished."""
        self.callbacks.resume_at(self.steps_done)
        if self.is_returning:
            self._save()
            self.is_returning = False
        self._extend_curve()
        if self.watch and self.steps_done:
            self.saver.retain(self.watch.checkpoints_to_keep(self.steps_done))
        if self.steps_done:
            self._rate()
        return self._is_finished()

    def _save_and_score(self) -> bool:
        """Do what is due after a step, and return whether the run is finished. A crash in scoring loses no due save."""
        is_saved = self._is_checkpoint_due()
        if is_saved:
            self._save(goes_on=self.steps_done < self.plan.steps)
        self._extend_curve()
        if not is_saved:
            goes_on = not self._is_finished()
            if goes_on and not (self.curve and self.curve.is_worth_saving(self.steps_done)):
                return False
            self._save(goes_on=goes_on)
        self._rate()
        return self._is_finished()

    def _is_finished(self) -> bool:
        step = self.steps_done
        return step >= self.plan.steps or self.callbacks.should_stop() or self.has_stop_reason(step)

    def _extend_curve(self) -> None:
        if self.curve and self.curve.is_due(self.steps_done):
            self._await_samples_ahead()
            self.curve.add_point(self.steps_done)

    def _rate(self) -> None:
        if self.curve:
            self.curve.lend_rating(self.steps_done)
        self.rate_checkpoint(self.steps_done)

    def _await_samples_ahead(self) -> None:
        """An `OverlappedSampler` has submitted the next step, and an engine takes one such batch at a time."""
        self.sampler.ahead()

    def _take_step(self, step: int) -> dict[str, Any]:
        config = self.plan.config
        timer = Stopwatch()
        heartbeat.begin_step(step)

        rollouts = self._source().take(step, timer)
        own = OwnGroups.of(rollouts, self.world)
        if config.rollout.has_episodes:
            check_failed_share(own.groups, config.rollout.max_failed_share, self.world)
        rate = learning_rate(step, self.plan.steps, config.train) * self.rate_scale
        if config.train.record_steps:
            record_step(self.log.run, self.plan, step, own, rate, self.world)
            timer.lap("record")

        heartbeat.phase("update")
        samples = own.weigh(self.learner.objective, config, self.world)
        dealt = self.learner.deal(samples_to_train_on(own, samples, self.learner, config, self.world))
        update = self.learner.update_on(dealt, rate)
        timer.lap("update")

        measures = dict(rollouts.metrics)
        if self.curriculum:
            measures |= self.curriculum.observe_on_ranks(
                step, own, samples, rollouts.rows_without_signal, self.world, replaced_rewards=rollouts.replaced_rewards
            )
        if self.world.device.type == "cuda":
            measures |= gpu_metrics(self.plan, dealt.outlines, timer.seconds["update"], self.world)
        return self.log.record_on_ranks(step, own, samples, update, rate, timer, measures, self.world)

    def _is_checkpoint_due(self) -> bool:
        return self.steps_done % self.plan.config.train.save_every == 0 or self.steps_done == self.plan.steps

    def _save(self, *, goes_on: bool = False) -> None:
        """If training `goes_on`, write in the background. A callback that may stop at this step needs it whole now."""
        self._await_save()
        self._source().save(self.saver.state_folder)
        if self.curriculum and self.world.is_leader:
            self.curriculum.save(self.saver.model_folder, self.saver.state_folder)
        spared = self.watch.checkpoints_to_keep(self.steps_done) if self.watch else ()
        if goes_on and self.plan.config.train.background_save and not self.callbacks.hear_of_checkpoints():
            self.saver.save_in_background(self.steps_done, spared)
        else:
            self.saver.save(self.steps_done, spared=spared)
            self._tell_of_checkpoint(self.steps_done)

    def _await_save(self) -> None:
        self._tell_of_checkpoint(self.saver.wait())

    def _tell_of_checkpoint(self, whole_step: int | None) -> None:
        if whole_step is not None:
            self.callbacks.after_checkpoint(whole_step)

    def _source(self) -> RolloutSource:
        """The default follows the trainer's parts, so that a caller may replace one of them between steps."""
        if self.source:
            return self.source
        learner = self.learner
        parts = SourceParts(self.plan, self.world, self.rows, self.order, self.sampler, self.scorer, learner.objective)
        return self.default_source.of(parts, self.saver.run, weight_version=lambda: learner.updates)
