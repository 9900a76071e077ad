"""`sweep`: check the variants, and run the sweep's flow."""

import signal
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from flows.operations import comparing, planning
from flows.operations.config_file import ConfigFile
from flows.operations.running import with_prefect
from flows.operations.status import status
from flows.sweep import variants as sweep_variants
from grpo_core.config import Config
from grpo_core.errors import InputError
from grpo_core.evals.result import RunResult
from grpo_core.evals.sweeps import SweepResult
from grpo_core.storage.home import grpo_home
from grpo_core.storage.sweep import Sweep
from infra.process.locks import lock_run_folder
from infra.process.signals import Cancelled, stop_request
from infra.run.history import new_run_path


def sweep(
    file: ConfigFile,
    variants: Sequence[sweep_variants.Changes],
    sweep_dir: str | None,
    at_once: int | None,
    *,
    stop_early: bool,
) -> SweepResult:
    """Run the variants, or go on with those in `sweep_dir`. By default `at_once` is what the GPUs have room for."""
    all_overrides = sweep_variants.overrides_of(variants, file.config)
    configs = [sweep_variants.load_variant(file, overrides, every=1) for overrides in all_overrides]
    _check_can_run(configs, at_once)
    plan = planning.plan_in_child(configs[0])
    at_once = at_once or sweep_variants.room_for_variants(plan, len(configs))

    default = grpo_home() / "sweeps" / file.config.name / new_run_path(file.config).name
    folder = Path(sweep_dir).expanduser().resolve() if sweep_dir else default
    folder.mkdir(parents=True, exist_ok=True)
    with closing(lock_run_folder(folder, file.config.name)):
        planned = sweep_variants.make_sweep(file, all_overrides, plan, folder)
        _check_starting_model(planned, file.config)
        planned.write()
        result = _run_flow(folder, at_once, stop_early=stop_early)
    finished = Sweep.stored(folder)
    assert finished is not None
    has_two_runs = len(finished.planned_runs()) > 1
    page = comparing.compare([str(folder)], str(folder / "compare.html")).page if has_two_runs else None
    return SweepResult(**dict(finished), result=result, page=page)


def _check_can_run(configs: list[Config], at_once: int | None) -> None:
    if at_once is not None and at_once < 1:
        raise InputError(f"The sweep cannot run {at_once} variants at once. Give 1 or more.")
    for config in configs:
        if config.rollout.urls and (at_once or 1) > 1:
            raise InputError("Variants cannot share the servers of rollout.urls at once. Run one at a time.")
        if config.parallel.nodes > 1 and not config.uses_scheduler:
            raise InputError("A sweep cannot start several nodes by itself. Set launcher, or parallel.nodes=1.")


def _check_starting_model(sweep: Sweep, config: Config) -> None:
    """A run that continues from a version has no use for `model` and `sft`, so its variants would all be alike."""
    not_begun = [variant for variant in sweep.variants if not variant.folder.plan.exists()]
    keys = {override.partition("=")[0] for variant in not_begun for override in variant.overrides}
    unused_keys = sorted(key for key in keys if key.partition(".")[0] in ("model", "sft"))
    if not (unused_keys and config.continue_from):
        return
    version = status(config)[config.continue_from]
    if version is not None:
        raise InputError(
            f"Varying {', '.join(unused_keys)} would change nothing, since every variant continues from the "
            f"{config.continue_from}, version {version}. Add continue_from=null."
        )


def _run_flow(folder: Path, at_once: int, *, stop_early: bool) -> RunResult:
    with with_prefect() as wait_until_ready:
        from flows.grpo import flush_prefect  # Slow, so it is done while the server starts.
        from flows.sweep.flow import grpo_sweep

        wait_until_ready()
        state = grpo_sweep(str(folder), at_once, stop_early, return_state=True)
        flush_prefect()
        if state.is_cancelled() or stop_request.is_asked:
            how_to_resume = f"The sweep was stopped. The same command with --sweep-dir {folder} goes on with it."
            raise Cancelled(stop_request.signal_number or signal.SIGTERM, how_to_resume)
        return RunResult.model_validate(state.result())
