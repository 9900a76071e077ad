"""Following `metrics.jsonl` for a copy of it."""

from collections.abc import Iterator
from pathlib import Path

from grpo_core.files import read_lines


class NewSteps:
    """A step that is done again after a retry does not come again: the copies would keep both points."""

    def __init__(self, metrics: Path, after: int = 0) -> None:
        self._path, self._last, self._seen = metrics, after, (0, 0)

    def __iter__(self) -> Iterator[tuple[int, dict[str, float]]]:
        """A step counts as copied once the next is asked for, so the one on which a copy failed comes again."""
        path = self._path
        if not path.exists() or (state := (path.stat().st_size, path.stat().st_mtime_ns)) == self._seen:
            return
        for line in read_lines(path):
            if (step := line.pop("step")) > self._last:
                yield step, {name: value for name, value in line.items() if value is not None}
                self._last = step
        self._seen = state
