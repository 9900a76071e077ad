"""The small records that stages hand each other. Each points into the run folder."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from grpo_core.gate import Verdict
from grpo_core.planning.plan import ModelSource
from grpo_core.run_folder import RunFolder


class Rollout(BaseModel):
    engine: str
    environment: dict[str, str]  # Confines a child to the devices that this run holds.


class Trained(BaseModel):
    step: int
    checkpoint: Path
    had_signal: bool


class Baseline(BaseModel):
    model: ModelSource
    version: int | None = None  # The champion's; None for the starting model.


class Evaluated(BaseModel):
    candidate: Path
    baseline_version: int | None


class Judged(BaseModel):
    """Stored as `verdict.json`, so that a run which is started again never judges its own champion against itself."""

    step: int
    evaluated: Evaluated
    verdict: Verdict
    model_version: int | None = None
    holdout_uses: int | None = None

    @classmethod
    def stored(cls, run: RunFolder, step: int) -> "Judged | None":
        judged = cls.model_validate_json(run.verdict.read_bytes()) if run.verdict.exists() else None
        return judged if judged and judged.step == step else None


class Result(BaseModel):
    """The contents of `result.json`."""

    status: Literal["completed", "skipped", "failed", "cancelled"] = "failed"
    name: str
    run_dir: str
    reason: str | None = None
    baseline: float | None = None
    candidate: float | None = None
    gain_lower_bound: float | None = None
    gate_rows: int = 0
    holdout_uses: int | None = None
    promoted: bool = False
    model_version: int | None = None
    step: int | None = None
    checkpoint: str | None = None
    data_hash: str | None = None
    flow_run_id: str | None = None
    mlflow_run_id: str | None = None
    notices: list[str] = []
