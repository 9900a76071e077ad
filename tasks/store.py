"""Which MLflow we talk to."""

import os
import re
from urllib.parse import quote

from infra.environment import grpo_home


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{quote(str(grpo_home()), safe='/ ')}/mlflow.db"


def artifact_location() -> str | None:
    """A database opened directly would put artifacts in ./mlruns, wherever that is. A server chooses for itself."""
    return (grpo_home() / "artifacts").as_uri() if re.match(r"sqlite|postgres|mysql|mssql", tracking_uri()) else None


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]+@", "***@", text)
