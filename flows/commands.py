"""What each command does. Only `run` and `train` start a run; the others do their planning in this process."""

import json
import os
import sys
import tempfile
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from flows.display import open_display, printable
from flows.summaries import describe_plan, describe_result
from grpo_core.config import Config
from grpo_core.errors import GrpoError, first_line
from grpo_core.planning.pinning import pin_model
from grpo_core.startup import quick_imports
from infra.records import Result
from infra.run import new_run_path, open_run
from infra.services import prefect_api
from infra.signals import stop_request
from infra.stand_alone import serve_until_stopped
from tasks.store import without_credentials


def run(config: Config, options: Namespace) -> None:
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")  # We print the first cause, once.
    run_dir = Path(options.run_dir or new_run_path(config)).absolute()
    with stop_request.listening(), prefect_api() as wait_until_ready:
        from flows.grpo import flush_prefect, grpo

        wait_until_ready()
        try:
            state = grpo(str(Path(options.config).absolute()), options.overrides, str(run_dir), return_state=True)
        except GrpoError:
            raise
        except Exception as error:
            stop_request.check()
            raise GrpoError(
                f"Prefect failed ({without_credentials(first_line(error))}). Check PREFECT_API_URL."
            ) from None
        flush_prefect()
        stop_request.check()
        result = Result.model_validate(state.result())
    print(f"\n{printable(describe_result(result))}")


def train(config: Config, options: Namespace) -> None:
    with open_display() as display, open_run(config, Path(options.run_dir or new_run_path(config)), display) as this:
        planned = this.prepare(this.plan())
        this.train(planned, this.start_rollout(planned))
    print(f"\n{printable(describe_result(this.result))}")


def rollout(config: Config, options: Namespace) -> None:
    model = pin_model(config.model)
    with quick_imports():
        from grpo_core.planning.planner import plan_server

    serve_until_stopped(config, *plan_server(config, model), say=lambda text: print(printable(text), flush=True))


def plan(config: Config, options: Namespace) -> None:
    model = pin_model(config.model)
    with quick_imports():
        from grpo_core.planning.planner import make_plan

    with tempfile.TemporaryDirectory() as rows, redirect_stdout(sys.stderr):  # A reward file may print.
        planned = make_plan(config, model, Path(rows))
    print(planned.model_dump_json(indent=2) if options.json else printable(describe_plan(planned)))


def data(config: Config, options: Namespace) -> None:
    model = pin_model(config.model)
    with quick_imports():
        from grpo_core.data.prepare import Preparation
        from grpo_core.policy.models import open_tokenizer

    for split, row in Preparation(config.data, open_tokenizer(model)).rows():
        ours = {"prompt" if isinstance(row.prompt, str) else "messages": row.prompt}
        print(json.dumps(ours | {"solution": None} | row.columns | {"split": split}, default=str))


def score(config: Config, options: Namespace) -> None:
    from grpo_core.rewards.trial import score_file

    output = sys.stdout
    with redirect_stdout(sys.stderr):
        for line in score_file(config, Path(options.file)):
            print(json.dumps(line), file=output)
