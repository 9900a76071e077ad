"""Real vLLM inside real training ranks."""

import re

import pytest

from grpo_core.config import GuardSettings, load_config
from grpo_core.swift import import_script
from grpo_core.utils.files import read_lines
from infra.process.job import Job
from infra.process.reporting import Reporter
from infra.process.supervisor import Supervisor
from tests.grpo_core.swift.test_translation import REPORT
from tests.support import tiny
from tests.support.offered import prompts_offered, prompts_trained_on
from tests.support.processes import PATIENCE, start
from tests.support.project import ROOT, SUPPORT, Project, metrics
from tests.support.selection import with_ci_marks
from tests.vllm import miniatures, ranks

pytestmark = pytest.mark.vllm

COMMON = "rollout.engine=vllm_colocate parallel.processes=2 train.steps=3 train.learning_rate=0.03 train.beta=0.01"
SPLIT, OFFLOAD = "rollout.tensor_parallel=2", "rollout.offload_model=true rollout.offload_optimizer=true"
NO_WINDOW = {"use_sliding_window": False, "layer_types": None}  # vLLM refuses a Qwen with one in only some layers.
QWEN2 = NO_WINDOW | {"hidden_size": 128}  # vLLM takes the width of its heads from this, whatever head_dim says.
CASES = {  # An architecture, changes to it, and overrides.
    "two engines": ("llama", {}, "rollout.temperature=0.6 rollout.group_size=3 train.prompts_per_step=1"),
    "untied": ("qwen3", NO_WINDOW | {"tie_word_embeddings": False}, f"{SPLIT} rollout.sleep_level=1 {OFFLOAD}"),
    "biases": ("qwen2", QWEN2, f"{SPLIT} parallel.sharding=zero2 {OFFLOAD}"),
    "one key head": ("mistral", {"num_key_value_heads": 1}, f"{SPLIT} parallel.sequence=2"),
    "gemma": ("gemma", {}, SPLIT),
    "gemma2": ("gemma2", {}, SPLIT),
    "gemma3": ("gemma3_text", {}, SPLIT),
    "deep sleep": ("llama", {}, f"{SPLIT} rollout.sleep_level=2 parallel.sharding=zero3 {OFFLOAD}"),
    "deep sleep, no update": ("llama", {}, f"rollout.sleep_level=2 rewards={SUPPORT}/rewards.py:constant train.beta=0"),
    "merged": ("llama", {}, f"{SPLIT} rollout.sleep_level=2 train.lora=true parallel.sharding=zero3"),
    "adapter": ("qwen3", NO_WINDOW, f"{SPLIT} train.lora.rank=3 parallel.sharding=zero3 {OFFLOAD}"),
    "fsdp, adapter": ("qwen3", NO_WINDOW, f"{SPLIT} train.lora.rank=3 parallel.sharding=fsdp {OFFLOAD}"),
    "episodes": ("llama", {}, f"{SPLIT} rollout.sleep_level=2 rollout.environment={SUPPORT}/agents.py:again"),
    "agent": ("llama", {}, f"{SPLIT} rollout.agent={SUPPORT}/programs.py:branching"),
    "some adapters": ("llama", {}, "train.lora.targets=[v_proj,down_proj]"),
}
AUDITED = {  # Models whose layout is not known, from miniatures.py.
    "experts, deep sleep": ("qwen3_moe", f"{SPLIT} rollout.sleep_level=2 parallel.sharding=zero3 {OFFLOAD}"),
    "fsdp, split experts": (
        "qwen3_moe",
        f"{SPLIT} rollout.sleep_level=2 parallel.sharding=fsdp parallel.experts=2 {OFFLOAD}",
    ),
    "experts with biases": ("gpt_oss", SPLIT),  # Its loader zeroes a bias in place on the second rank.
    "fused adapter": ("phi3", f"{SPLIT} rollout.sleep_level=1 train.lora.rank=3 parallel.sharding=zero3 {OFFLOAD}"),
    "transformers' code": ("olmo2", SPLIT),
}
LAGGING = {
    "lag": ("llama", {}, f"{SPLIT} rollout.lag=2 rollout.max_batch=6 rollout.sleep_level=2 train.learning_rate=1e-4"),
    "lag, agent, adapter": (
        "llama",
        {},
        f"rollout.lag=2 train.lora=true rollout.agent={SUPPORT}/programs.py:branching train.learning_rate=1e-4",
    ),
}
FAULTS = {"ignores_weights": "does not hold them", "keeps_its_cache": "did not clear its prefix cache"}
IN_CI = ("ignores_weights", "two engines", "untied", "adapter", "episodes")


def _selected_cases(request):
    """A launch makes only the runs that this module's selected tests read."""
    names = set()
    for item in request.session.items:
        if item.path == request.path and "launch" in item.fixturenames:
            names.update(item.callspec.params.values() if hasattr(item, "callspec") else ["untied", "two engines"])
    return names


@pytest.fixture(scope="module")
def launch(tmp_path_factory, vllm_model, request):
    project, orders = Project(tmp_path_factory.mktemp("colocated"), vllm_model()), []
    wanted = _selected_cases(request)
    for name in [*FAULTS, *CASES, *LAGGING, *AUDITED]:
        if name not in wanted:
            continue
        if name in AUDITED:
            architecture, overrides = AUDITED[name]
            overrides += " train.learning_rate=0.01"
            model = tiny.save(miniatures.model(architecture), project.path / architecture)
        else:
            architecture, changes, overrides = (CASES | LAGGING).get(name, ("llama", {}, ""))
            model = vllm_model(architecture, **changes)
        plan = project.prepare(f"model={model}", *COMMON.split(), *overrides.split(), run=name).model_dump(mode="json")
        orders.append({"run": str(project.path / name), "plan": plan, "fault": name if name in FAULTS else None})
    (folder := project.run_folder("launch")).create()
    job = Job("train", f"{ranks.__name__}:work", {"orders": orders}, 2, {"PYTHONPATH": str(ROOT)})
    Supervisor(folder, GuardSettings(stall_seconds=120, retries=0), Reporter()).run(job)
    return project


def seen_by_ranks(run):
    return [next(read_lines(run.path / f"rank-{rank}.jsonl")) for rank in range(2)]


@pytest.mark.parametrize("name", with_ci_marks(CASES | AUDITED, IN_CI))
def test_the_engine_follows_large_updates(launch, name):
    run = launch.run_folder(name)
    assert [rank.get("error") for rank in seen_by_ranks(run)] == [None, None]
    assert [line["logprob_gap"] < 1e-3 and line["entropy"] > 0 for line in metrics(run)] == [True] * 3
    assert "no update" in name or metrics(run)[-1]["kl"] > 0.01
    assert [rank["has_adapter"] for rank in seen_by_ranks(run)] == ["adapter" in name] * 2


@pytest.mark.parametrize("name", with_ci_marks(LAGGING, ["lag"]))
def test_samples_are_carried_into_later_steps(launch, name):
    run = launch.run_folder(name)
    assert [rank.get("error") for rank in seen_by_ranks(run)] == [None, None]
    assert prompts_trained_on(run) == prompts_offered(run)
    assert 0 < max(line["max_age"] for line in metrics(run)) <= 2
    assert all(line["mean_logprob_gap"] < 0.05 and line["grad_norm"] > 0 for line in metrics(run))


@pytest.mark.ci
def test_tensor_parallel_peers_send_the_same_requests_and_other_engines_do_not(launch):
    first, second = (rank["requests"] for rank in seen_by_ranks(launch.run_folder("untied")))
    assert first == second
    assert len({seed for _, seed in first}) == len(first) == 3 * 8
    first, second = (rank["requests"] for rank in seen_by_ranks(launch.run_folder("two engines")))
    assert len({seed for _, seed in first + second}) == len(first + second) == 3 * 3


@pytest.mark.parametrize("fault", with_ci_marks(FAULTS, IN_CI))
def test_a_sync_that_does_not_take_stops_the_run(launch, fault):
    run = launch.run_folder(fault)
    assert all(FAULTS[fault] in rank["error"] for rank in seen_by_ranks(run))
    assert len(metrics(run)) == 1


PLUGIN = """
from swift.plugin import ORM, orms

class Digits(ORM):
    def __call__(self, completions, **_):
        return [sum(map(str.isdigit, completion)) for completion in completions]

orms["MY_REWARD"] = Digits
"""


def test_the_job_of_the_bug_report_runs_to_a_clean_end(project, processes):
    """As it is imported. Where the report is absent, the example that has its layout stands in."""
    tiny.save(tiny.model("qwen2", head_dim=32, **QWEN2), project.path / "model")
    project.write("plugin.py", PLUGIN)
    project.write_sums(8)
    job = ROOT / "examples/sequence-parallel.yaml"
    smaller = "model=model", "data.train=rows.jsonl", "rewards=plugin.py:MY_REWARD", "rollout.max_new_tokens=8"
    if REPORT.exists():
        example, job = load_config(job, model_only=True), project.write("job.yaml", import_script(REPORT))
        assert load_config(job, model_only=True).parallel == example.parallel
    whole_distribution = "rollout.top_k=0", "rollout.top_p=1", "train.dtype=float32"  # So that the gap means something.
    process = start("train", job, "--run-dir=run", *smaller, *whole_distribution, "log_to=[]", cwd=project.path)
    stdout, stderr = process.communicate(timeout=2 * PATIENCE)
    assert (process.returncode, stderr, processes()) == (0, "", [])
    run = project.run_folder()
    assert [line["logprob_gap"] < 1e-3 and line["grad_norm"] > 0 for line in metrics(run)] == [True, True]
    logs = [path.read_text() for path in sorted(run.logs.glob("train-*"))]
    assert [log.endswith("Process groups destroyed.\n") for log in logs] == [True] * 4 + [False]
    text = "\n".join([stdout, *logs])
    assert not re.search(r"(?i)teardown|destroy_process_group|leak|deprecat|traceback", text)
    of_vllm = re.compile(r"WARNING .*\.py:\d+\]|.*Warning: NUMA binding")  # What it says of running on a CPU.
    warnings = [line for line in text.splitlines() if "warn" in line.lower() and not of_vllm.match(line)]
    assert [line.split(".")[0] for line in warnings] == ["Warning  Mostly truncated"]  # Completions have 8 tokens.
