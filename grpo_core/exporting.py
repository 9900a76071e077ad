"""Turning an adapter into a whole model."""

import shutil
from pathlib import Path

from grpo_core import progress
from grpo_core.errors import InputError
from grpo_core.files import read_json
from grpo_core.planning.plan import ModelSource
from grpo_core.policy.lora import load_adapter, merged_weights
from grpo_core.policy.models import open_model, open_tokenizer
from grpo_core.saving import model_tensors, write_model


def base_of(adapter: Path) -> ModelSource:
    config = read_json(adapter / "adapter_config.json")
    if not (name := config.get("base_model_name_or_path")):
        raise InputError(f"{adapter}/adapter_config.json names no base model. Set base_model_name_or_path in it.")
    return ModelSource(name=name, revision=config.get("revision"))


def merge_adapter(base: ModelSource, adapter: Path, folder: Path) -> None:
    """Write base plus adapter to `folder`, a weight at a time."""
    model = open_model(base)
    progress.phase("export")
    load_adapter(model, adapter)
    shutil.rmtree(folder, ignore_errors=True)
    write_model(model, merged_weights(model, model_tensors(model)), open_tokenizer(base), folder)
