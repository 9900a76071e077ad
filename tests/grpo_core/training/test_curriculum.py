from collections import Counter

import pytest

from grpo_core.data.rows import RowFile, RowOrder
from grpo_core.errors import InputError
from grpo_core.evals.comparison import export
from grpo_core.runtime.world import World
from grpo_core.storage.pass_rates import read_pass_rates
from grpo_core.training.curriculum import Curriculum, Visit
from grpo_core.utils.files import read_lines
from tests.support.project import SUPPORT, fingerprint, metrics
from tests.support.steering import returns, train

JOB = "train.curriculum=true", f"rewards={SUPPORT}/rewards.py:low_ids_of_odd_sums"


def drawn(project, teaches, steps, *overrides):
    config = project.prepare(*overrides).config
    rows = RowFile(project.run_folder().rows, "train")
    curriculum = Curriculum(rows, config, {})
    order = []
    for step in range(1, steps + 1):
        indices = curriculum.of_step(step)
        assert curriculum.of_step(step) == indices
        curriculum.observe(step, [Visit(rows[index].prompt_id, 0.5, teaches(index, step)) for index in indices])
        order.append(indices)
    return order


def test_while_all_prompts_teach_the_order_is_the_plain_one(project):
    plain = RowOrder(6, 2, 42, shuffle=True)
    assert drawn(project, lambda *_: True, 9) == [plain.of_step(step) for step in range(1, 10)]


def test_a_quiet_prompt_is_drawn_less_often_never_lost_and_back_once_it_teaches(project):
    order = drawn(project, lambda index, step: index > 0 or step > 150, 300, "train.prompts_per_step=1")
    while_quiet = Counter(index for (index,) in order[:150])
    assert while_quiet[1] // 9 <= while_quiet[0] <= while_quiet[1] // 9 + 2
    once_it_teaches = Counter(index for (index,) in order[210:])
    assert abs(once_it_teaches[0] - once_it_teaches[1]) <= 1


def test_steps_are_full_even_if_no_prompt_teaches(project):
    counts = Counter(index for indices in drawn(project, lambda *_: False, 30) for index in indices)
    assert counts.total() == 60 and len(counts) == 6 and min(counts.values()) >= 8


def test_a_column_of_pass_rates_gives_it_a_start(project):
    project.write_rows({"prompt": f"{n}?", "pass_rate": rate} for n, rate in enumerate([0, "1.0", 0.5, None]))
    assert [sorted(indices) for indices in drawn(project, lambda *_: True, 2)] == [[2, 3], [2, 3]]


@pytest.mark.parametrize("setting", ["seed=42", "rollout.lag=2", "train.dynamic_sampling=1"])
def test_a_resume_draws_what_an_uninterrupted_run_does(project, setting):
    job = *JOB, setting, "train.steps=8"
    straight = project.train(*job, run="straight")
    assert sum(line["skipped_prompts"] for line in metrics(straight)) > 0
    trainer = project.trainer(*job)
    trainer.train(lambda: trainer.steps_done == 4)
    resumed = project.train(*job)
    if "lag" in setting:
        assert [line["prompt"] for line in read_lines(resumed.completions)] == [
            line["prompt"] for line in read_lines(straight.completions)
        ]
    else:
        assert fingerprint(resumed) == fingerprint(straight)


@pytest.mark.parametrize("lora", ["false", "true"])
def test_the_next_night_knows_what_its_model_does(project, lora):
    job = *JOB, "train.steps=3", f"train.lora={lora}"
    first = project.train(*job)
    model = export(first, project.prepare(*job), first.checkpoints / "step-3", World())
    rates = read_pass_rates(model)
    for row in RowFile(first.rows, "train"):
        is_even = int(row.columns["solution"]) % 2 == 0
        assert (rates[row.prompt_id].pass_rate == pytest.approx(0.1)) == is_even
        assert rates[row.prompt_id].quiet_groups == is_even
    assert sum(line["groups_with_signal"] for line in metrics(first)) < 6
    second = project.train(*job, f"model={model}", run="second")
    assert sum(line["groups_with_signal"] for line in metrics(second)) == 6


def mostly_solved(project, **options):
    project.write_rows({"prompt": f"{n}?", "solution": "easy" if n % 4 else "hard"} for n in range(16))
    reward = f"rewards=[{{use: '{SUPPORT}/rewards.py:mostly_solved', options: {options}}}]"
    return reward, "train.curriculum=true", "train.prompts_per_step=4", "guard.collapse_steps=2", "train.steps=6"


@pytest.mark.parametrize("dynamic_sampling", [0, 1])
def test_skipping_solved_prompts_is_no_collapse(project, dynamic_sampling):
    run = train(project, *mostly_solved(project), f"train.dynamic_sampling={dynamic_sampling}")
    assert returns(run) == []
    later = metrics(run)[4:]
    assert min(line.get("reward_before_replacing", line["reward"]) for line in later) < 0.3
    assert min(line["reward_with_skipped"] for line in later) > 0.6


def test_a_collapse_shows_once_the_solved_prompts_are_back(project):
    run = train(project, *mostly_solved(project, ruined_after=5), "train.steps=12", "guard.recoveries=0")
    assert len(returns(run)) == 1


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "pass_rates.jsonl").write_text('{"prompt_id": "a"}\n')
    with pytest.raises(InputError, match=r"pass_rates.jsonl is damaged.* delete it"):
        read_pass_rates(tmp_path)
