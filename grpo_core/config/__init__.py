"""Typed settings, and reading them from YAML. Nothing here imports torch."""

from grpo_core.config.loading import load_config
from grpo_core.config.settings import (
    Config,
    DataSettings,
    EvaluationSettings,
    GateSettings,
    GuardSettings,
    LoraSettings,
    ParallelSettings,
    RewardSettings,
    RolloutSettings,
    Source,
    TrainSettings,
)

__all__ = [
    "Config",
    "DataSettings",
    "EvaluationSettings",
    "GateSettings",
    "GuardSettings",
    "LoraSettings",
    "ParallelSettings",
    "RewardSettings",
    "RolloutSettings",
    "Source",
    "TrainSettings",
    "load_config",
]
