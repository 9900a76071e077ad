"""Exporting the candidate, and scoring it and the baseline on the held-out rows."""

import dataclasses
import heapq
import re
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from grpo_core import progress
from grpo_core.data.prepare import encode_prompt
from grpo_core.data.rows import Row, RowFile
from grpo_core.files import json_line, publish, write_text
from grpo_core.planning.plan import ModelSource, Plan
from grpo_core.policy.assembly import open_leader_first
from grpo_core.policy.compute import Compute, choose_backend
from grpo_core.policy.lora import load_adapter, merged_weights
from grpo_core.policy.models import open_config, open_model, open_tokenizer, place, stop_ids, use_attention
from grpo_core.policy.packable import why_not_packable
from grpo_core.rewards.loading import load_rewards
from grpo_core.rewards.scoring import Scorer, TrainerState
from grpo_core.rollout.engine import Engine, Sampling
from grpo_core.rollout.groups import GroupSampler, score_groups
from grpo_core.rollout.local import LocalEngine
from grpo_core.rollout.vllm.engines import VllmEngine, open_vllm
from grpo_core.rollout.vllm.weights import PolicyWeights
from grpo_core.run_folder import RunFolder
from grpo_core.saving import model_tensors, write_model
from grpo_core.world import World

_INCIDENTAL = re.compile("^_|dtype|version|architectures|token_id|use_cache")  # Keys of a config that change no logit.


def export(run: RunFolder, plan: Plan, checkpoint: Path, world: World) -> Path:
    """Return a folder that holds the whole trained model. An adapter is merged into its base, a weight at a time."""
    if plan.config.train.lora is None:
        return checkpoint
    if world.is_leader:
        model = open_model(plan.model)
        progress.phase("export")
        load_adapter(model, checkpoint)
        draft = run.scratch / "export"
        for stale in (draft, run.export):
            shutil.rmtree(stale, ignore_errors=True)
        write_model(model, merged_weights(model, model_tensors(model)), open_tokenizer(plan.model), draft)
        publish(draft, run.export)
    world.barrier()
    return run.export


def evaluate(
    run: RunFolder, plan: Plan, baseline: ModelSource, candidate: ModelSource, world: World, urls: Sequence[str] = ()
) -> None:
    """Write `evaluation.jsonl`: both models' greedy answers to each held-out row, and their rewards."""
    held_out = RowFile(run.rows, "eval")
    rows = heapq.nsmallest(plan.config.evaluation.max_rows or len(held_out), held_out, key=lambda row: row.prompt_id)
    rows.sort(key=lambda row: len(row.token_ids))  # Prompts that are decoded together then need little padding.
    scorer = Scorer(load_rewards(plan.config.rewards), plan.data.columns)
    sources = (baseline, candidate)
    vllm = open_vllm(run, plan, urls, world) if rows and _one_vllm_can_run(sources, rows, plan, world) else None
    before, after = (_answers(source, rows, plan, scorer, vllm, world) if rows else [] for source in sources)
    if world.is_leader:
        lines = (
            json_line({"prompt_id": row.prompt_id, "prompt": row.text, "baseline": old, "candidate": new})
            for row, old, new in zip(rows, before, after, strict=True)
        )
        write_text(run.evaluation, b"".join(lines).decode())


def _one_vllm_can_run(sources: Sequence[ModelSource], rows: list[Row], plan: Plan, world: World) -> bool:
    """Both models are scored on one engine, and the run's vLLM takes only weights of the run's own model."""
    if plan.engine == "local":
        return False

    def blueprint(source: ModelSource) -> dict[str, Any]:
        return {key: value for key, value in open_config(source).to_dict().items() if not _INCIDENTAL.search(key)}

    def fits(source: ModelSource) -> bool:
        tokenizer, limit = open_tokenizer(source), plan.config.data.max_prompt_tokens
        return all(len(encode_prompt(row.prompt, tokenizer)) <= limit for row in rows)

    can_run = all(blueprint(source) == blueprint(plan.model) and fits(source) for source in sources)
    if not can_run and world.is_leader:
        progress.notice("The champion is of another kind than this run's model, so the local engine scores both.")
    return can_run


def _local_engine(model: PreTrainedModel, plan: Plan, world: World) -> Engine:
    config, dtype, packed = plan.config, getattr(torch, plan.dtype), why_not_packable(model.config) is None
    backend = choose_backend("auto", model.config, world.device, dtype) if packed else None
    place(use_attention(model, packed=packed), world.device, dtype)
    return LocalEngine(
        lambda: nullcontext(model),
        Compute(world.device, dtype, backend),
        max_batch=config.rollout.max_batch,
        pass_tokens=config.train.micro_batch_tokens,
    )


def _answers(
    source: ModelSource, rows: list[Row], plan: Plan, scorer: Scorer, vllm: VllmEngine | None, world: World
) -> list[dict[str, Any]]:
    """The champion may be of another family, so each model gets its own tokenizer and its own path."""
    config = plan.config
    model, tokenizer = open_leader_first(source, world).requires_grad_(False), open_tokenizer(source)
    if vllm:
        vllm.follow(PolicyWeights(model, getattr(torch, plan.dtype)))
    engine = vllm or _local_engine(model, plan, world)
    greedy = Sampling(config.rollout.max_new_tokens, stop_ids(model, tokenizer), temperature=0)
    rows = [dataclasses.replace(row, token_ids=encode_prompt(row.prompt, tokenizer)) for row in rows]
    groups = GroupSampler(engine, tokenizer, greedy, 1, world).sample(rows, config.seed, step=0)
    # The same state for both, so that a reward which changes as training goes on judges them alike.
    scores = score_groups(groups, scorer, TrainerState(plan.steps, plan.steps, plan.epochs_after(plan.steps)), world)
    model.to("meta")
    return [
        {"completion": group.texts[0], "reward": score.total} for group, (score,) in zip(groups, scores, strict=True)
    ]
