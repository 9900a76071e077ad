"""A whole step, ours beside TRL's `GRPOTrainer`, in float32: `python -m benchmarks.step_time --gsm8k train.jsonl`.

Each side runs in a fresh process with the same environment. The first step warms up and is not counted.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.measure import in_fresh_process, memory_bytes, report
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, WORKLOADS, Workload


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--gsm8k", type=Path, default=Path("gsm8k/train.jsonl"), help="GSM8K's training problems")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--worker", choices=["ours", "trl"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.workloads != ["sums"] and not options.gsm8k.is_file():
        parser.error(f"{options.gsm8k} does not exist. Give --gsm8k, or only --workloads sums.")
    if options.worker:
        return _work(options)

    print(f"{'workload':<10}{'TRL s/step':>12}{'ours s/step':>13}{'ratio':>8}{'TRL GiB':>10}{'ours GiB':>10}")
    for name in options.workloads:
        arguments = [
            f"--workloads={name}",
            f"--gsm8k={options.gsm8k}",
            f"--steps={options.steps}",
            f"--model={options.model}",
        ]
        (trl,), (ours,) = (
            in_fresh_process(
                "benchmarks.step_time", [*arguments, f"--worker={side}"], more={"CUDA_VISIBLE_DEVICES": ""}
            )
            for side in ("trl", "ours")
        )
        times = f"{trl['seconds']:>12.1f}{ours['seconds']:>13.1f}{trl['seconds'] / ours['seconds']:>7.1f}x"
        print(f"{name:<10}{times}{trl['peak'] / 2**30:>10.1f}{ours['peak'] / 2**30:>10.1f}", flush=True)


def _work(options: argparse.Namespace) -> None:
    (name,), steps = options.workloads, options.steps + 1
    workload = WORKLOADS[name]
    rows = workloads.rows(name, steps * workload.prompts_per_step, options.gsm8k)
    with tempfile.TemporaryDirectory() as folder:
        ends = (time_ours if options.worker == "ours" else time_trl)(workload, rows, options.model, steps, Path(folder))
    seconds = statistics.fmean(ends[index] - ends[index - 1] for index in range(2, len(ends)))
    report(seconds=seconds, peak=memory_bytes("VmHWM"))


if __name__ == "__main__":
    main()
