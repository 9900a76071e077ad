"""What each rank of a layout test runs: many short trainings, since starting the ranks is most of the cost."""

from pathlib import Path

import torch

from grpo_core import evaluation
from grpo_core.files import append_lines
from grpo_core.planning.plan import Plan
from grpo_core.run_folder import RunFolder
from grpo_core.trainer import build_trainer
from grpo_core.world import World


def work(job, orders):
    everyone = World.join(job.store, "cpu")
    worlds = {size: everyone.with_sequence_size(size) for size in (1, 2, 4) if everyone.size % size == 0}
    for order in orders:
        run, plan = RunFolder(Path(order["run"])), Plan.model_validate(order["plan"])
        print(f"Case: {run.path}")
        globals()[order["action"]](run, plan, worlds[plan.config.parallel.sequence])


def train(run, plan, world):
    trainer = build_trainer(run, plan, world)
    policy, passes = trainer.learner.models.shards.policy, []

    def note_pass(_, inputs):
        if torch.is_grad_enabled():
            passes.append(inputs[0].numel())

    policy.model.get_input_embeddings().register_forward_pre_hook(note_pass)
    trainer.train()
    held = sum(getattr(weight, "ds_tensor", weight).numel() for weight in policy.parameters())
    append_lines(run.path / f"rank-{world.rank}.jsonl", [{"passes": passes, "weights_held": held}])


def train_with_one_bad_gradient(run, plan, world):
    """The last rank alone meets a NaN, in the first step."""
    trainer = build_trainer(run, plan, world)

    def poison(_, __, output):
        if trainer.steps_done == 0 and world.rank == world.size - 1 and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.nan)

    trainer.learner.models.shards.policy.model.model.norm.register_forward_hook(poison)
    trainer.train()


def evaluate(run, plan, world):
    evaluation.evaluate(run, plan, plan.model, plan.model, world)
