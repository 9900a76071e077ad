import errno
import json
import shutil

import pytest

from grpo_core import checkpoints
from grpo_core.checkpoints import STATE_FILE, Checkpoints
from grpo_core.errors import InputError
from tests.support import tiny
from tests.support.project import fingerprint, metrics

# Six rows at two a step: an epoch ends at step 3.
SETTINGS = (
    "train.steps=6",
    "train.beta=0.1",
    "train.schedule=cosine",
    "train.warmup_steps=2",
    "train.weight_decay=0.1",
)


@pytest.mark.parametrize("variant", ["seed=42", "train.lora=true", "train.dtype=bfloat16", "train.updates_per_batch=2"])
@pytest.mark.parametrize("saved_at", [2, 3])
def test_a_resumed_run_is_the_same_run(project, saved_at, variant):
    interrupted = project.trainer(*SETTINGS, variant)
    interrupted.train(stop_requested=lambda: interrupted.steps_done == saved_at)
    interrupted.step()  # Logged, and lost.
    resumed = project.train(*SETTINGS, variant)
    assert [line["step"] for line in metrics(resumed)] == [1, 2, 3, 4, 5, 6]
    assert fingerprint(resumed) == fingerprint(project.train(*SETTINGS, variant, run="straight"))


def test_raising_steps_continues_a_finished_run(project):
    project.train("train.steps=2")
    assert fingerprint(project.train("train.steps=4")) == fingerprint(project.train("train.steps=4", run="straight"))
    with pytest.raises(InputError, match="already at step 4"):
        project.prepare("train.steps=3")


def test_a_changed_meaning_is_refused_with_the_difference_and_loses_nothing(project):
    project.write("mine.py", "def reward(completion_ids): return [ids[0] for ids in completion_ids]")
    model = tiny.save(tiny.model(), project.path / "model")
    settings = "rewards=mine.py:reward", f"model={model}"
    run = project.train(*settings)
    before = fingerprint(run), run.plan.read_text(), (run.rows / "train.jsonl").read_text()

    def refused(message, *overrides):
        with pytest.raises(InputError, match=message):
            project.prepare(*settings, *overrides)

    refused(r"train.learning_rate: was 0.001, is now 0.5", "train.learning_rate=0.5")
    refused(r"seed: was 42, is now 1", "seed=1")
    refused(r'train.dtype: was "float32", is now "bfloat16"', "train.dtype=bfloat16")
    project.write_sums(7)
    refused(r'data: was "6 training .* is now "7 training')
    project.write("mine.py", "def reward(completion_ids): return [ids[-1] for ids in completion_ids]")
    refused("the code of reward")
    tiny.save(tiny.model(seed=1), model)
    refused('model: was "files')
    assert before == (fingerprint(run), run.plan.read_text(), (run.rows / "train.jsonl").read_text())


def test_a_run_folder_and_its_data_may_move(project):
    shutil.move(project.train().path, project.path / "moved")
    (project.path / "rows.jsonl").rename(project.path / "renamed.jsonl")
    assert project.trainer("data.train=renamed.jsonl", "train.steps=3", run="moved").steps_done == 2


def test_retention_holds_across_attempts(project):
    project.train("train.steps=3", "train.save_every=1", "train.keep_checkpoints=3")
    run = project.train("train.steps=5", "train.save_every=1", "train.keep_checkpoints=3")
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["step-3", "step-4", "step-5"]
    assert sorted(path.name for path in run.optimizer.iterdir()) == ["step-4", "step-5"]


@pytest.mark.parametrize("publications_that_fit", [0, 1])
def test_a_save_that_is_cut_short_loses_nothing(project, monkeypatch, publications_that_fit):
    settings = "train.steps=3", "train.save_every=1", "train.keep_checkpoints=1"
    run, publish, done = project.train(*settings, "train.steps=1"), checkpoints.publish, []

    def publish_until_full(draft, final):
        if len(done) == publications_that_fit:
            raise OSError(errno.ENOSPC, "No space left on device")
        done.append(publish(draft, final))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoints, "publish", publish_until_full)
        project.train(*settings)
    assert Checkpoints(run).steps() == [1]
    assert fingerprint(project.train(*settings)) == fingerprint(project.train(*settings, run="straight"))
    assert Checkpoints(run).steps() == [3]


@pytest.mark.parametrize("file", ["checkpoints/step-2/model.safetensors", "optimizer/step-2/moments.safetensors"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(project, capsys, file):
    run = project.train("train.save_every=1")
    whole = fingerprint(run)
    (run.path / file).write_bytes(b"cut short")
    assert fingerprint(project.train("train.save_every=1")) == whole
    assert "Checkpoint 2 is not whole" in capsys.readouterr().err
    assert (run.path / "damaged/step-2").is_dir()


@pytest.mark.parametrize("file", ["format.json", f"checkpoints/step-2/{STATE_FILE}"])
def test_a_later_format_is_refused(project, file):
    path = project.train().path / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        project.prepare()


def test_someone_elses_folder_is_not_overwritten(project):
    (project.path / "run/checkpoints").mkdir(parents=True)
    with pytest.raises(InputError, match="is not a run folder"):
        project.prepare()
