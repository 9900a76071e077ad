import json

import pytest

from tests.support.project import SUPPORT


@pytest.fixture
def sabotage(project, monkeypatch):
    """Return a function that plans one fault in the project's trainer."""
    folder = project.path / "sabotage"
    folder.mkdir()
    monkeypatch.setenv("SABOTAGE", str(folder))
    config = project.config_file.read_text().replace(f"{SUPPORT}/rewards.py:low_ids", f"{SUPPORT}/sabotage.py:reward")
    project.config_file.write_text(config)

    def plan(faults, *, step, place, rank=0):
        planned = folder / f"{step}-{place}-{rank}.json"
        planned.write_text(json.dumps({"rank": rank, "step": step, "place": place, "faults": faults}))
        return planned

    return plan
