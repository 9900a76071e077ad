"""The `grpo` command. Only the command that was asked for is imported, so that `--help` answers at once."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

_COMMANDS = {
    "run": "the whole flow: train, evaluate, gate and register",
    "train": "guarded training alone, without Prefect or MLflow",
    "plan": "check a config, and print batch arithmetic, layout and memory",
    "data": "print the prepared rows as JSON Lines",
    "score": "try the rewards on a file of completions",
    "rollout": "a stand-alone vLLM server, for a run's rollout.urls",
}
_EXIT_STATUS = "exit status: 0 done (promoted or not), 1 the run failed, 2 bad config or input, 128+N ended by signal N"


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="grpo", description="Train language models with GRPO.", epilog=_EXIT_STATUS)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose, epilog=_EXIT_STATUS, allow_abbrev=False)
        command.set_defaults(command=name)
        command.add_argument("config", metavar="CONFIG", help="a YAML file")
        if name == "score":
            command.add_argument("file", metavar="FILE", help="JSON Lines of `completion` and the rewards' columns")
        command.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as train.steps=20")
        if name in ("run", "train"):
            command.add_argument("--run-dir", metavar="DIR", help="the run folder; naming it again resumes the run")
        if name == "plan":
            command.add_argument("--json", action="store_true", help="print the plan as JSON")
    if arguments and arguments[0] in _COMMANDS:  # Only a command's own parser lets overrides follow a flag.
        return commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    try:
        return _run(options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As in `grpo data | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _run(options: argparse.Namespace) -> int:
    from flows import commands
    from flows.display import printable
    from grpo_core.config import load_config
    from grpo_core.errors import GrpoError, InputError
    from infra.diagnosis import StageFailed
    from infra.signals import Cancelled

    try:
        config = load_config(options.config, options.overrides, model_only=options.command == "rollout")
        getattr(commands, options.command)(config, options)
        sys.stdout.flush()
        return 0
    except BrokenPipeError:
        raise
    except Cancelled as stop:
        message, status = str(stop), 128 + stop.signal_number
    except StageFailed as error:
        failure = error.failure
        message, status = (
            (f"error: {error}", 2) if failure.kind == "input" else (f"error: {error}\nLog: {failure.log}", 1)
        )
    except (GrpoError, OSError) as error:
        message, status = f"error: {error}", 2 if isinstance(error, InputError) else 1
    print(printable(message), file=sys.stderr)
    return status
