"""A real Jupyter kernel."""

import re
import time
from html.parser import HTMLParser

import pytest

from grpo_core.utils.files import read_json
from tests.support.project import metrics
from tests.support.scripts import job_of, notebook

pytestmark = pytest.mark.ci


class Elements(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.found = []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def steps_shown(kind, content):
    if kind != "update_display_data":
        return 0
    shown = re.search(r'<progress value="(\d+)" max="100000"', content["data"]["text/html"])
    return int(shown[1]) if shown else 0


def test_progress_an_interrupt_a_resume_and_the_report(project, processes):
    folder = 'run"><script>'  # The report shows it, as it shows what models wrote.
    run = project.run_folder(folder)
    with notebook(project.path) as kernel:
        kernel.run(job_of(project))
        of_the_kernel = processes()
        cell = kernel.start(f"gp.train(job, train={{'steps': 100000}}, run_dir={folder!r})")
        outputs = []
        for output in cell:
            outputs.append(output)
            if steps_shown(*output) >= 2:
                break
        assert steps_shown(*outputs[-1]), outputs
        kernel.manager.interrupt_kernel()
        outputs += cell

        assert [content["ename"] for kind, content in outputs if kind == "error"] == ["KeyboardInterrupt"]
        assert [kind for kind, _ in outputs].count("display_data") == 1
        assert processes() == of_the_kernel
        result = read_json(run.result)
        step = result["step"]
        assert (result["status"], step) == ("cancelled", len(metrics(run)))
        assert (run.checkpoints / f"step-{step}").is_dir()
        assert f"with step {step} saved" in "".join(content.get("text", "") for _, content in outputs)

        outputs = kernel.run(f"gp.train(job, train={{'steps': {step + 1}}}, run_dir={folder!r})")
        (shown,) = [content["data"] for kind, content in outputs if kind == "execute_result"]
        kernel.run("import sys; assert 'torch' not in sys.modules")
    assert f"to step {step + 1}" in shown["text/plain"]
    ((tag, attributes),) = Elements(shown["text/html"]).found
    assert (tag, attributes["sandbox"], attributes["srcdoc"]) == ("iframe", "", run.report.read_text())
    assert f"Resuming from step {step}." in attributes["srcdoc"]
    assert "<script" not in attributes["srcdoc"]


AWAITS = """
import threading
from grpo_pipeline.interrupts import cancellation_put_off

is_stopped = threading.Event()

def work():
    print("working", flush=True)
    is_stopped.wait()

await cancellation_put_off(work, lambda number: is_stopped.set())
"""


def test_an_interrupt_reaches_a_cell_that_awaits_a_call(tmp_path, processes):
    with notebook(tmp_path) as kernel:
        cell = kernel.start(AWAITS)
        assert next(cell)[0] == "stream"
        time.sleep(1)  # So that the kernel's loop has gone idle.
        kernel.manager.interrupt_kernel()
        assert [content["ename"] for kind, content in cell if kind == "error"] == ["CancelledError"]
