"""Pinning a run to one model, one data set and one meaning, and refusing to resume it as another."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from grpo_core import progress
from grpo_core.checkpoints import Checkpoints
from grpo_core.config import Config
from grpo_core.config.paths import is_local
from grpo_core.errors import InputError, first_line
from grpo_core.planning.plan import ModelSource, Plan
from grpo_core.run_folder import RunFolder

# These leave every past and future update as it is, or only say how far to go. Data and a model folder are
# compared by content, so they may move.
_FREE_TO_CHANGE = (
    "model", "data.train", "data.eval", "data.columns", "data.bad_rows",
    "train.steps", "train.epochs", "train.dtype", "train.attention",
    "train.micro_batch_tokens", "train.gradient_checkpointing", "train.save_every", "train.keep_checkpoints",
    "rollout.engine", "rollout.max_batch", "rollout.urls", "rollout.tensor_parallel", "rollout.window",
    "rollout.gpu_memory", "rollout.sleep_level", "rollout.offload_model", "rollout.offload_optimizer", "rollout.sync",
    "rollout.sync_dir", "rollout.verify_every", "rollout.host", "rollout.port", "rollout.vllm",
    "parallel", "evaluation", "gate", "guard", "deployment", "continue_from", "skip_unchanged", "keep_runs", "log_to",
    "launcher", "slurm", "rollout.tool_seconds", "rollout.tool_workers", "rollout.keep_history",
)  # fmt: skip
_OF_EPISODES = ("rollout.environment", "rollout.tools", "rollout.max_turns", "rollout.max_episode_tokens")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def pin_model(name: str) -> ModelSource:
    if is_local(name):
        return ModelSource(name=name, fingerprint=_fingerprint(Path(name)))
    from huggingface_hub import hf_hub_download

    progress.phase("download", name)
    try:
        return ModelSource(name=name, revision=Path(hf_hub_download(name, "config.json")).parent.name)
    except Exception as error:
        raise InputError(
            f"The model '{name}' is no folder here, and the hub does not give it ({type(error).__name__}). "
            "Check the name and the network; for a private or gated model, set HF_TOKEN."
        ) from None


def _fingerprint(folder: Path) -> str:
    """Hash the config and evenly spaced pieces of the weights: hashing them whole would take minutes."""
    weights = sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])
    if not (folder / "config.json").is_file() or not weights:
        raise InputError(f"{folder} is not a model folder. It needs config.json and weights, from `save_pretrained`.")
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for path in weights:
        size = path.stat().st_size
        with path.open("rb") as file:
            if path.suffix == ".safetensors":
                _check_whole(path)
            for sample in range(_SAMPLES):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * sample // _SAMPLES))
                progress.tick()
    return digest.hexdigest()[:16]


def _check_whole(path: Path) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        safe_open(path, "numpy")
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or cut short ({first_line(error)}). Copy it again.") from None


def pinned_plan(run: RunFolder) -> Plan | None:
    """Return the plan that binds this run. Before the first checkpoint nothing does, as nothing could be lost."""
    return Plan.read(run) if Checkpoints(run).steps() else None


def check_same_settings(run: RunFolder, pinned: Plan, config: Config) -> None:
    _refuse_differences(run, _meaning(pinned.config), _meaning(config))


def check_same_plan(run: RunFolder, pinned: Plan, plan: Plan) -> None:
    def pins(of: Plan) -> dict[str, Any]:
        code = {} if plan.config.guard.allow_reward_edits else of.reward_code
        return _meaning(of.config) | {
            "model": f"{of.model.name}@{of.model.revision}" if of.model.revision else f"files {of.model.fingerprint}",
            "data": f"{of.data.train_rows} training and {of.data.eval_rows} held-out rows, hash {of.data.hash[:12]}",
            "train.dtype": of.dtype,
            **{f"the code of {name} (guard.allow_reward_edits=true accepts this)": code[name] for name in code},
        }

    _refuse_differences(run, pins(pinned), pins(plan))
    latest = Checkpoints(run).latest()
    if latest and latest.state.step > plan.steps:
        raise InputError(f"{run.path} is already at step {latest.state.step}. Set train.steps to that or more.")
    train = plan.config.train
    if plan.steps != pinned.steps and (train.schedule != "constant" or train.warmup_ratio):
        progress.notice(f"From here the learning rate follows a schedule of {plan.steps} steps, not {pinned.steps}.")


def inputs_hash(plan: Plan, seed: int) -> str:
    """Hash all that decides what a run learns and how it is judged. `seed` is the config's, not one night's."""
    config = plan.config
    model = config.continue_from or plan.model.revision or plan.model.fingerprint
    judging = config.model_dump(mode="json", include={"evaluation", "gate"})
    inputs = [_meaning(config) | {"seed": seed}, model, plan.data.hash, plan.reward_code, plan.steps, judging]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _meaning(config: Config) -> dict[str, Any]:
    meaning = {
        key: value
        for key, value in config.flat().items()
        if not any(key == free or key.startswith(f"{free}.") for free in _FREE_TO_CHANGE)
    }
    meaning["rewards"] = [reward | {"use": Path(reward["use"]).name, "trial": None} for reward in meaning["rewards"]]
    if not (rollout := config.rollout).has_episodes:
        return {key: value for key, value in meaning.items() if key not in _OF_EPISODES}
    names = {"rollout.environment": Path(rollout.environment or "").name}
    return meaning | names | {"rollout.tools": [Path(tool).name for tool in rollout.tools]}


def _refuse_differences(run: RunFolder, before: dict[str, Any], now: dict[str, Any]) -> None:
    differences = [
        f"  {key}: was {json.dumps(before.get(key))}, is now {json.dumps(now.get(key))}"
        for key in before | now
        if before.get(key) != now.get(key)
    ]
    if differences:
        raise InputError(
            "\n".join([f"{run.path} cannot be resumed, because what it trains has changed:", *differences])
            + "\nPut these back, or give a new --run-dir."
        )
