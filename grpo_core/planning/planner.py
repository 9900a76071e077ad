"""Checking all that can be checked without weights, and deriving the plan."""

import importlib.util
import math
import shutil
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import yaml
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from grpo_core import progress
from grpo_core.config import Config
from grpo_core.config.settings import DtypeName, EngineName
from grpo_core.config.zero_file import ZeroFile
from grpo_core.data.cache import RowCache, content_key
from grpo_core.data.held_out import HeldOut
from grpo_core.data.prepare import DataSummary, Preparation
from grpo_core.data.rows import RowFile
from grpo_core.errors import InputError
from grpo_core.files import publish, write_json, write_text
from grpo_core.planning import engines
from grpo_core.planning.episodes import EpisodeSetup
from grpo_core.planning.machine import check_disk, gpus_have_bfloat16, gpus_of_a_node, visible_gpus
from grpo_core.planning.memory import Workload
from grpo_core.planning.pinning import check_same_plan, pinned_plan
from grpo_core.planning.plan import GIB, Gpu, MemoryEstimate, ModelShape, ModelSource, Plan
from grpo_core.policy.lora import add_adapter
from grpo_core.policy.models import open_config, open_tokenizer, skeleton
from grpo_core.policy.packable import why_not_packable
from grpo_core.rewards.loading import Reward, check_columns_exist, check_row, columns_for_every_row, load_rewards
from grpo_core.rewards.reward_model import RewardModel
from grpo_core.rewards.scoring import TrainerState
from grpo_core.rewards.trial import Trial
from grpo_core.run_folder import RunFolder

_NOMINAL_GPU_BYTES = 80 * 10**9


def prepare_run(
    run: RunFolder, config: Config, model: ModelSource, *, will_train: bool = True, cache: Path | None = None
) -> Plan:
    """Plan, prepare the rows, and store both. If the plan is refused, the run folder stays as it was."""
    pinned, draft = pinned_plan(run), run.scratch / "rows"
    dtype, engine = (pinned.dtype, pinned.engine) if pinned else (None, None)
    plan = make_plan(config, model, draft, dtype, engine, cache=cache)
    if pinned:
        check_same_plan(run, pinned, plan)
    if plan.gpus and len(plan.gpus) < config.parallel.processes:
        raise InputError(
            f"parallel.processes is {config.parallel.processes}, and {len(plan.gpus)} GPUs are visible. "
            "Lower it, or check CUDA_VISIBLE_DEVICES."
        )
    if problem := _missing_software(plan):
        raise InputError(problem)
    if will_train:
        check_disk(run, plan)
    shutil.rmtree(run.rows, ignore_errors=True)
    publish(draft, run.rows)
    write_text(run.config, yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True))
    write_json(run.plan, plan.model_dump(mode="json"))
    return plan


def make_plan(
    config: Config,
    model: ModelSource,
    rows_folder: Path,
    pinned_dtype: DtypeName | None = None,
    pinned_engine: EngineName | None = None,
    *,
    cache: Path | None = None,
) -> Plan:
    """What only this machine lacks is a note here, not an error: a plan is often made for another machine."""
    progress.phase("download", model.name)
    model_config, tokenizer = open_config(model), open_tokenizer(model)
    shape, not_packable = _shape(model_config, config), why_not_packable(model_config)
    _check_sequence_size(config, shape, not_packable)
    _check_window(config, model_config)
    train, rollout, gpus = config.train, config.rollout, gpus_of_a_node(config)
    engine = engines.choose_engine(config, shape, on_gpu=bool(gpus), pinned=pinned_engine)
    engines.check_engine(config, engine, shape)

    episodes = EpisodeSetup(config, tokenizer)
    rewards = load_rewards([*config.rewards, *episodes.added_rewards], config)
    data = _prepare_rows(config.model_copy(update={"data": episodes.data}), tokenizer, rewards, rows_folder, cache)
    check_columns_exist(rewards, data.columns, config.data.train[0].path)
    if episodes.environment:
        episodes.environment.check_columns(data.columns)
    if data.largest_token_id >= shape.vocabulary:
        raise InputError(
            f"The tokenizer of {model.name} gives the id {data.largest_token_id}, and the model has only "
            f"{shape.vocabulary}. Save the model with the tokenizer that belongs to it."
        )

    dtype = _dtype(config, pinned_dtype)
    recompute = bool(gpus) if train.gradient_checkpointing is None else train.gradient_checkpointing
    compute_bytes = 2 if dtype == "bfloat16" else 4
    scorers = [reward.function for reward in rewards if isinstance(reward.function, RewardModel)]
    reward_bytes = sum(scorer.weight_bytes(on_gpu=bool(gpus)) for scorer in scorers)
    workload = Workload(
        config, shape, data.longest_prompt, compute_bytes, not not_packable, recompute, bool(gpus), engine, reward_bytes
    )
    memory = workload.estimate()
    steps = train.steps or math.ceil(Fraction(str(train.epochs)) * data.train_rows / train.prompts_per_step)
    held_out = HeldOut(rows_folder, config, steps)
    encode = partial(tokenizer.encode, add_special_tokens=False)
    trial = Trial(data.columns, encode, TrainerState(0, steps), rollout.group_size)
    trial.run(rewards, RowFile(rows_folder, "trial"))
    plan = Plan(
        config=config,
        model=model,
        shape=shape,
        data=data,
        reward_code={reward.name: reward.code_hash for reward in rewards if reward.code_hash} | episodes.code,
        added_rewards=episodes.added_rewards,
        tools=episodes.tools,
        steps=steps,
        completions_per_step=train.prompts_per_step * config.rollout.group_size,
        engine=engine,
        device="cuda" if gpus else "cpu",
        gpus=gpus,
        dtype=dtype,
        packed=not not_packable,
        gradient_checkpointing=recompute,
        memory=memory,
        given_messages=trial.given_messages,
        notes=trial.notes + _notes(config, engine, data, not_packable) + _memory_notes(workload, memory, gpus),
        gate_rows=held_out.gate_prompts,
        selection_rows=held_out.selection_count,
    )
    if engine == "vllm_colocate" or plan.has_managed_server:
        plan.vllm = engines.vllm_arguments(config, model, shape, dtype, gpus, colocated=engine == "vllm_colocate")
    if engine == "vllm_colocate":
        plan.sleep_level = engines.sleep_level(config, on_gpu=bool(gpus))
    if engine == "vllm_server" and gpus:
        plan.may_use_nccl = rollout.sync == "nccl" or (rollout.sync == "auto" and engines.has_vllm())
    engines.check_server_gpus(plan)
    if problem := _missing_software(plan):
        plan.notes.append(problem)
    return plan


def plan_server(config: Config, model: ModelSource) -> tuple[dict[str, Any], list[Gpu]]:
    """Return the arguments of a stand-alone rollout server, and the GPUs that it may take. It needs no data."""
    if not engines.has_vllm():
        raise InputError("A rollout server needs vLLM. Install the extra: pip install '.[vllm]'")
    config = config.model_copy(update={"rollout": config.rollout.model_copy(update={"urls": []}), "launcher": "local"})
    model_config, gpus = open_config(model), visible_gpus()
    shape = _shape(model_config, config)
    _check_window(config, model_config)
    engines.check_engine(config, "vllm_server", shape)
    if 0 < len(gpus) < (size := config.rollout.tensor_parallel):
        raise InputError(f"rollout.tensor_parallel is {size}, and {len(gpus)} GPUs are visible. Lower it.")
    return engines.vllm_arguments(config, model, shape, _dtype(config, None), gpus, colocated=False), gpus


def _prepare_rows(
    config: Config, tokenizer: PreTrainedTokenizerBase, rewards: list[Reward], folder: Path, cache: Path | None
) -> DataSummary:
    kinds = sorted({"data_source", *(column for reward in rewards for column in reward.settings.when)})
    preparation = Preparation(
        config.data, tokenizer, sets=config.evaluation.sets, check=partial(check_row, rewards), kinds=kinds
    )
    if cache is None:
        return preparation.write(folder)
    demands = [(reward.settings.when, columns_for_every_row([reward])) for reward in rewards]
    return RowCache(cache).prepare(preparation, folder, partial(content_key, config, tokenizer, demands))


def _dtype(config: Config, pinned: DtypeName | None) -> DtypeName:
    if config.train.dtype != "auto":
        return config.train.dtype
    has_bfloat16 = config.gpus_per_node if config.launcher == "slurm" else gpus_have_bfloat16()
    return pinned or ("bfloat16" if has_bfloat16 else "float32")


def _shape(model_config: PreTrainedConfig, config: Config) -> ModelShape:
    model, text = skeleton(model_config), model_config.get_text_config()
    vocabulary, width = model.get_input_embeddings().weight.shape
    if config.train.lora:
        add_adapter(model, config.train.lora, config.seed)

    def size(name: str, default: int) -> int:
        value = getattr(text, name, None)
        return value if isinstance(value, int) and value > 0 else default

    hidden, heads = size("hidden_size", width), size("num_attention_heads", 1)
    return ModelShape(
        architecture=model_config.model_type,
        parameters=sum(weight.numel() for weight in model.parameters()),
        trainable=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        embedding=vocabulary * width,
        layers=size("num_hidden_layers", 1),
        hidden=hidden,
        intermediate=size("intermediate_size", 4 * hidden),
        query_heads=heads,
        key_heads=size("num_key_value_heads", heads),
        head_width=size("head_dim", hidden // heads),
        vocabulary=vocabulary,
        window=size("max_position_embeddings", 0) or None,
    )


def _check_sequence_size(config: Config, shape: ModelShape, not_packable: str | None) -> None:
    sequence = config.parallel.sequence
    if sequence > 1 and not_packable:
        raise InputError(f"parallel.sequence needs a model that can be packed: {not_packable}. Set it to 1.")
    if sequence > shape.query_heads:
        sizes = [size for size in range(1, shape.query_heads + 1) if config.parallel.world_size % size == 0]
        raise InputError(
            f"parallel.sequence is {sequence}, and the model has only {shape.query_heads} query heads to share out. "
            f"With {config.parallel.world_size} processes these sizes fit: {', '.join(map(str, sizes))}."
        )


def _check_window(config: Config, model_config: PreTrainedConfig) -> None:
    window = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    prompt, completion = config.data.max_prompt_tokens, config.rollout.max_new_tokens
    if window and 0 < window < prompt + completion:
        raise InputError(
            f"data.max_prompt_tokens ({prompt}) and rollout.max_new_tokens ({completion}) need a window of "
            f"{prompt + completion} tokens, and the model's is {window}. Lower them to add up to {window} or less."
        )
    if window and 0 < window < (config.rollout.window or 0):
        raise InputError(f"rollout.window is beyond the model's {window} tokens. Set it to {prompt + completion}.")


def _missing_software(plan: Plan) -> str | None:
    config = plan.config
    if config.parallel.sharding != "none" and importlib.util.find_spec("deepspeed") is None:
        return "parallel.sharding needs DeepSpeed. Install the extra: pip install '.[deepspeed]'"
    if config.train.attention in ("flash", "varlen") and (plan.device, plan.dtype) != ("cuda", "bfloat16"):
        return f"train.attention {config.train.attention} needs a GPU and bfloat16. Set it to auto."
    if config.train.attention == "flash" and importlib.util.find_spec("flash_attn") is None:
        return "train.attention flash needs flash-attn. Install the extra: pip install '.[flash-attn]'"
    return engines.missing_for_engine(plan)


def _notes(config: Config, engine: EngineName, data: DataSummary, not_packable: str | None) -> list[str]:
    notes = []
    if not_packable:
        notes.append(f"This model trains on plain rows, without sharing prompts: {not_packable}.")
    if config.rollout.top_k or config.rollout.top_p < 1:
        notes.append(
            "With rollout.top_k or top_p, samples come from a narrower distribution than the one that is trained, "
            "and the gradient is not corrected for the tokens that are left out."
            + " vLLM reports the narrowed probabilities, so logprob_gap includes the difference."
            * (engine != "local")
        )
    if "tools" in data.columns and not config.rollout.tools and "tools" not in config.data.template_options:
        notes.append(
            "The rows' `tools` column reaches only the rewards, so the model is told of no tool. Offer tools with "
            "rollout.tools, or describe them under data.template_options.tools."
        )
    if data.train_rows < config.train.prompts_per_step:
        notes.append(f"There are only {data.train_rows} training rows, so each step repeats some.")
    if (rows := min(data.eval_rows, config.evaluation.max_rows or data.eval_rows)) < config.gate.min_rows:
        notes.append(f"With {rows} held-out rows, fewer than gate.min_rows, no model can be promoted.")
    for name in config.log_to:
        if importlib.util.find_spec(name) is None:
            notes.append(f"{name} is not installed, so it gets no metrics. Install the extra: pip install '.[{name}]'")
    if config.parallel.deepspeed and (ignored := ZeroFile.read(Path(config.parallel.deepspeed)).ignored):
        notes.append(f"Of {config.parallel.deepspeed} only zero_optimization is used, not: {', '.join(ignored)}.")
    return notes


def _memory_notes(workload: Workload, memory: MemoryEstimate, gpus: list[Gpu]) -> list[str]:
    if gpus:
        needed, capacity, where = memory.peak, min(gpu.memory_bytes for gpu in gpus), "each GPU"
    else:
        needed, capacity = memory.peak * workload.config.parallel.processes, psutil.virtual_memory().total
        where = "this machine"
    if needed <= capacity:
        return []
    problem = f"This needs about {needed / GIB:.1f} GiB, and {where} has {capacity / GIB:.1f}, so it will not fit."
    notes = [f"{problem} {workload.advice(capacity, len(gpus))}"]
    if not gpus:
        on_gpus = workload.on_gpus()
        peak = on_gpus.estimate().peak
        advice = "" if peak <= _NOMINAL_GPU_BYTES else f" For 80 GB GPUs: {on_gpus.advice(_NOMINAL_GPU_BYTES, 0)}"
        notes.append(f"On GPUs it would need about {peak / GIB:.1f} GiB each.{advice}")
    return notes
