"""The plan and the result, in words."""

from grpo_core.planning.plan import GIB, Plan
from infra.records import Result
from tasks.store import tracking_uri, without_credentials


def describe_plan(plan: Plan) -> str:
    config, shape, data, parallel = plan.config, plan.shape, plan.data, plan.config.parallel
    parts = plan.memory.model_dump(exclude={"peak"})
    lines = {
        "Model": f"{plan.model.name} ({shape.architecture}): "
        f"{shape.parameters:,} parameters, {shape.trainable:,} trained",
        "Data": f"{data.train_rows:,} training rows, {data.eval_rows:,} held out, {data.overlong_rows:,} too long; "
        f"longest prompt {data.longest_prompt} tokens",
        "Step": f"{config.train.prompts_per_step} prompts x {config.rollout.group_size} samples = "
        f"{plan.completions_per_step} completions of up to {config.rollout.max_new_tokens} tokens",
        "Length": f"{plan.steps:,} steps, {plan.epochs_after(plan.steps):.3g} epochs",
        "Layout": f"{parallel.world_size} on {plan.device} = data {parallel.world_size // parallel.sequence} x "
        f"sequence {parallel.sequence}; sharding {parallel.sharding}{' with offload' * parallel.offload}; "
        f"{plan.engine} engine",
        "Passes": f"{plan.dtype}, {'packed' if plan.packed else 'plain rows'}, up to "
        f"{config.train.micro_batch_tokens:,} tokens each{', gradient checkpointing' * plan.gradient_checkpointing}",
        "Memory": f"about {plan.memory.peak / GIB:.1f} GiB for each process ("
        + ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)
        + ")",
    }
    return _table([*lines.items(), *(("Note", note) for note in plan.notes)])


def describe_result(result: Result) -> str:
    lines = []
    if result.baseline is not None and result.candidate is not None:
        lines += [("Before", f"{result.baseline:.3f}"), ("After", f"{result.candidate:.3f}")]
    if result.model_version is None:
        lines += [("Trained", f"to step {result.step}")]
        load = f"transformers.pipeline('text-generation', {result.checkpoint!r})"
    else:
        alias = "champion" if result.promoted else "challenger"
        lines += [("Gate", f"{'Promoted' if result.promoted else 'Not promoted'}. {result.reason}")]
        if result.holdout_uses and result.holdout_uses > 1:
            lines += [
                ("Holdout", f"has now judged {result.holdout_uses} candidates; each use is another chance for luck")
            ]
        lines += [("Model", f"{result.name} version {result.model_version}, @{alias}")]
        load = (
            f"mlflow.set_tracking_uri({without_credentials(tracking_uri())!r})\n"
            f"mlflow.transformers.load_model({f'models:/{result.name}@{alias}'!r})"
        )
    return _table([*lines, ("Run", result.run_dir), ("Load", load)])


def _table(lines: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<9}" + text.replace("\n", "\n" + " " * 9) for label, text in lines)
