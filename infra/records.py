"""The small records that stages hand each other. Each points into the run folder."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from grpo_core.gate import Pair, Verdict
from grpo_core.planning.plan import ModelSource
from grpo_core.run_folder import RunFolder


class Origin(BaseModel):
    """Stored as `origin.json`: what a run was given that its config does not say."""

    is_deployed: bool = False
    config_seed: int | None = None
    seed: int | None = None  # A scheduled run's own, which takes the place of `config_seed`.
    parent_version: int | None = None

    @classmethod
    def stored(cls, run: RunFolder) -> "Origin":
        return cls.model_validate_json(run.origin.read_bytes()) if run.origin.exists() else cls()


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
    step: int | None = None  # The candidate's. None is the last.


class Judged(BaseModel):
    """Stored as `verdict.json`, so that a run which is started again never judges its own champion against itself."""

    step: int
    evaluated: Evaluated
    verdict: Verdict
    model_version: int | None = None
    holdout_uses: int | None = None
    is_outpaced: bool = False  # Another version became champion after the comparison, which has to be made again.

    @property
    def candidate_step(self) -> int:
        return self.evaluated.step or self.step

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
    gain_upper_bound: float | None = None
    gate_rows: int = 0
    pass_at: dict[int, Pair] = {}
    sets: dict[str, Pair] = {}
    holdout_uses: int | None = None
    promoted: bool = False
    model_version: int | None = None
    baseline_version: int | None = None
    parent_version: int | None = None
    candidate_step: int | None = None
    step: int | None = None
    checkpoint: str | None = None
    data_hash: str | None = None
    flow_run_id: str | None = None
    mlflow_run_id: str | None = None
    notices: list[str] = []
    stage_seconds: dict[str, float] = {}

    @classmethod
    def stored(cls, run: RunFolder) -> "Result | None":
        return cls.model_validate_json(run.result.read_bytes()) if run.result.exists() else None

    @property
    def headline(self) -> str:
        if self.status != "completed" or self.model_version is None:
            return self.status.capitalize()
        return "Promoted" if self.promoted else "Not promoted"
