"""A whole step, ours beside TRL's `GRPOTrainer`, in float32: `python -m benchmarks.step_time --gsm8k train.jsonl`.

Each side runs in a fresh process with the same environment. Two steps warm up and are not counted: the second is the
first to hold optimizer state and activations together, and so it still pays for touching new memory.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.measure import GIB, fresh_processes, memory_bytes
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, WORKLOADS, Workload
from grpo_core.jobs import JobFolder

_WARM_UP_STEPS = 2


def time_ours(workload: Workload, rows: list[dict[str, Any]], model: str, steps: int, folder: Path) -> list[float]:
    from grpo_core.config import Config
    from grpo_core.planning.pinning import pin_model
    from grpo_core.planning.planner import prepare_run
    from grpo_core.run_folder import RunFolder
    from grpo_core.trainer import build_trainer
    from grpo_core.world import World

    (folder / "rows.json").write_text(json.dumps(rows))
    train = {"steps": steps, "prompts_per_step": workload.prompts_per_step, "learning_rate": LEARNING_RATE}
    config = Config.model_validate(
        {
            "name": "benchmark",
            "model": model,
            "data": {"train": str(folder / "rows.json"), "holdout": 0, "shuffle": False, "max_prompt_tokens": 900},
            "rewards": {"use": f"{workloads.__file__}:{workload.reward}", "format": "messages"},
            "rollout": {"group_size": GROUP_SIZE, "max_new_tokens": workload.new_tokens},
            "train": train | {"dtype": "float32", "gradient_checkpointing": False},
        }
    )
    run = RunFolder(folder / "run")
    run.create()
    trainer = build_trainer(run, prepare_run(run, config, pin_model(model)), World())
    ends = [time.perf_counter()]
    for _ in range(steps):
        trainer.step()
        ends.append(time.perf_counter())
    return ends


def time_trl(workload: Workload, rows: list[dict[str, Any]], model: str, steps: int, folder: Path) -> list[float]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    settings = GRPOConfig(
        output_dir=str(folder),
        max_steps=steps,
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=workload.prompts_per_step,
        num_generations=GROUP_SIZE,
        max_completion_length=workload.new_tokens,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    reward = getattr(workloads, workload.reward)
    trainer = GRPOTrainer(model, reward, settings, Dataset.from_list(rows), callbacks=[Clock()])
    ends.append(time.perf_counter())
    trainer.train()
    return ends


def work(job: JobFolder, side: str, name: str, gsm8k: str, model: str, steps: int) -> tuple[float, int]:
    workload, all_steps = WORKLOADS[name], _WARM_UP_STEPS + steps
    rows = workloads.rows(name, all_steps * workload.prompts_per_step, Path(gsm8k))
    with tempfile.TemporaryDirectory() as folder:
        ends = (time_ours if side == "ours" else time_trl)(workload, rows, model, all_steps, Path(folder))
    return (ends[-1] - ends[_WARM_UP_STEPS]) / steps, memory_bytes("VmHWM")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--gsm8k", type=Path, default=Path("gsm8k/train.jsonl"), help="GSM8K's training problems")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--model", default=workloads.MODEL)
    options = parser.parse_args(arguments)
    if options.workloads != ["sums"] and not options.gsm8k.is_file():
        parser.error(f"{options.gsm8k} does not exist. Give --gsm8k, or only --workloads sums.")

    print(f"{'workload':<10}{'TRL s/step':>12}{'ours s/step':>13}{'ratio':>8}{'TRL GiB':>10}{'ours GiB':>10}")
    job = {"gsm8k": str(options.gsm8k), "model": options.model, "steps": options.steps}
    for name in options.workloads:
        with fresh_processes() as (call, _):
            (theirs, their_peak), (ours, our_peak) = (
                call("benchmarks.step_time:work", side=side, name=name, **job) for side in ("trl", "ours")
            )
        times = f"{theirs:>12.1f}{ours:>13.1f}{theirs / ours:>7.1f}x"
        print(f"{name:<10}{times}{their_peak / GIB:>10.1f}{our_peak / GIB:>10.1f}", flush=True)


if __name__ == "__main__":
    main()
