import random

import pytest
from scipy.stats import ttest_rel

from grpo_core.config import GateSettings
from grpo_core.gate import judge

CLEAR_GAIN = [(0, 1)] * 20 + [(1, 1)] * 15 + [(1, 0)] * 2 + [(0, 0)] * 13


def lines(pairs, prompts=None):
    return [
        {"prompt_id": index % (prompts or len(pairs)), "baseline": {"reward": before}, "candidate": {"reward": after}}
        for index, (before, after) in enumerate(pairs)
    ]


def test_a_clear_gain_is_promoted_on_a_paired_bound():
    verdict = judge(lines(CLEAR_GAIN), GateSettings())
    before, after = zip(*CLEAR_GAIN, strict=True)
    expected = ttest_rel(after, before, alternative="greater").confidence_interval(0.99).low
    assert (verdict.promoted, verdict.baseline, verdict.candidate) == (True, 0.34, 0.7)
    assert verdict.gain_lower_bound == pytest.approx(expected)


@pytest.mark.parametrize(
    ("evaluation", "options", "reason"),
    [
        ([], {}, "no scored held-out row"),
        (lines([(0, 1)] * 29), {}, "Only 29"),
        (lines([(0, 1)] * 90, prompts=3), {}, "Only 3"),
        (lines([(0, 1)] * 5 + [(None, 1)] * 50), {}, "Only 5"),
        (lines([(1, 1)] * 50), {}, "not above the margin"),
        (lines(CLEAR_GAIN), {"margin": 0.3}, "not above the margin of 0.3"),
    ],
)
def test_weak_evidence_is_not_promoted(evaluation, options, reason):
    verdict = judge(evaluation, GateSettings(**options))
    assert not verdict.promoted
    assert reason in verdict.reason


def test_a_run_without_signal_is_not_promoted():
    assert not judge(lines(CLEAR_GAIN), GateSettings(), had_signal=False).promoted


def test_noise_is_promoted_about_once_in_a_hundred():
    draw = random.Random(0).random
    trials = ([(draw() < 0.4, draw() < 0.4) for _ in range(60)] for _ in range(1000))
    assert sum(judge(lines(pairs), GateSettings()).promoted for pairs in trials) <= 20
