"""`report.html`: one page about a run, however it ended, that needs no server and runs no script."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from grpo_core.errors import InputError
from grpo_core.storage.checkpoints import Checkpoints
from grpo_core.storage.plan import Plan
from grpo_core.storage.run_folder import RunFolder, sft_folder
from grpo_core.storage.run_logs import read_log
from grpo_core.utils.files import read_json, read_lines, write_text
from infra.run.results import Result, read_record
from infra.run.warning_signs import warning_signs
from tasks.registry.nights import Lineage
from tasks.report.balance import describe_rollouts
from tasks.report.charts import Curve, Interval
from tasks.report.comparison import changed_prompts, gain_bars, reward_notes
from tasks.report.filters import templates
from tasks.report.held_out_chart import HeldOutChart
from tasks.report.lineage_chart import LineageChart
from tasks.report.thumbnails import thumbnail

_CURVES = {"reward": "Reward", "kl": "KL", "entropy": "Entropy", "completion_length": "Length, tokens"}
_PARTS_OF_A_STEP = {"sample_seconds": "sampling", "score_seconds": "scoring", "update_seconds": "updating"}


def write_report(folder: RunFolder, result: Result) -> None:
    """Write the page. It tells what `result.json` does, which a refused resume leaves as it was, or else `result`."""
    result = Result.stored(folder) or result
    steps = list(read_log(folder.metrics))
    warnings = [collapse.describe() for collapse in result.collapses] + warning_signs(steps)

    def unless_damaged(path: Path, read: Callable[[], Any]) -> Any:
        try:
            return read() if path.exists() else None
        except (InputError, ValueError):
            warnings.append(f"Damaged file. {path.name} cannot be read, so what it holds is left out of this page.")
            return None

    plan = unless_damaged(folder.plan, lambda: Plan.read(folder))
    failure = unless_damaged(folder.failure, lambda: read_json(folder.failure))
    ratings = unless_damaged(folder.selection, lambda: Checkpoints(folder).ratings().rewards)
    changes = None
    if result.was_judged:
        lines = read_lines(folder.evaluation)
        changes = unless_damaged(folder.evaluation, lambda: changed_prompts(lines, result.deciding_reward))
    lineage = unless_damaged(folder.lineage, lambda: read_record(folder.lineage, Lineage))
    pages = templates()
    pages.filters["thumbnail"] = partial(thumbnail, folder)
    page = pages.get_template("page.html").render(
        result=result,
        plan=plan,
        failure=failure,
        interval=Interval.of(result, plan.config.gate.margin) if plan else None,
        reward_notes=reward_notes(result, plan.config if plan else None),
        gain_bars=gain_bars(result.explanation) if result.explanation else [],
        warnings=warnings,
        curves=_curves(steps, plan),
        sft_loss=Curve.of(list(read_log(sft_folder(folder).metrics)), "loss"),
        held_out=HeldOutChart.of(list(read_log(folder.curve)), result.collapses),
        has_steps=bool(steps),
        rollouts=describe_rollouts(steps),
        times=_times(result, steps),
        ratings=ratings or {},
        changes=changes or {},
        lineage=lineage,
        lineage_chart=LineageChart.of(lineage.nights) if lineage else None,
    )
    write_text(folder.report, page)


def _curves(steps: list[dict[str, Any]], plan: Plan | None) -> dict[str, Curve | None]:
    curves = {title: Curve.of(steps, key) for key, title in _CURVES.items()}
    if not plan or not plan.config.train.beta:
        curves[_CURVES["kl"]] = None
    if plan and plan.teacher:
        curves["KL from the teacher"] = Curve.of(steps, "teacher_kl")
    if plan and plan.config.train.curriculum:
        curves["Reward, with skipped prompts"] = Curve.of(steps, "reward_with_skipped")
    return curves


def _times(result: Result, steps: list[dict[str, Any]]) -> dict[str, float]:
    """The steps' times are those of all attempts that count. The stages' are of the last."""
    in_steps = {}
    for key, name in _PARTS_OF_A_STEP.items():
        in_steps[f"train: {name}"] = sum(step.get(key, 0) for step in steps)
    times: dict[str, float] = {}
    for stage, seconds in result.stage_seconds.items():
        if stage == "train":
            times |= in_steps
            times["train: starting, saving, rating"] = seconds - sum(in_steps.values())
        else:
            times[stage] = seconds
    times |= in_steps  # The last try may have had no training left to do.
    return {name: seconds for name, seconds in times.items() if seconds >= 0.05}
