import pytest

from grpo_core.evals.sweeps import why_hopeless


def curve(*rewards):
    return [
        {"step": 2 * index, "held_out/reward": reward, "held_out/standard_error": 0.05}
        for index, reward in enumerate(rewards)
    ]


@pytest.mark.parametrize(
    ("own", "rival", "is_hopeless"),
    [
        (curve(0.2, 0.2, 0.2), curve(0.2, 0.3, 0.4), True),
        (curve(0.2, 0.2, None), curve(0.2, 0.4), True),
        (curve(0.6, 0.0, 0.0), curve(0.6, 0.6, 0.6), True),  # The starting model does not count.
        (curve(0.2, 0.2), curve(0.2, 0.9), False),  # A third of its steps are not over.
        (curve(0.2, 0.2, 0.2), curve(0.2, 0.3, 0.33), False),  # Within the noise.
        (curve(0.2, 0.2, 0.2), curve(0.2, 0.2, 0.2, 0.9), False),  # The rival had more steps.
        (curve(0.2, 0.5, 0.1), curve(0.2, 0.3, 0.5), False),  # Its best counts.
        (curve(*[0.2] * 7), curve(0.2, 0.9), False),  # It has finished.
        (curve(0.2, 0.2, 0.2), [], False),
        ([], curve(0.9), False),
    ],
)
def test_only_a_variant_that_is_clearly_behind_is_hopeless(own, rival, is_hopeless):
    assert (why_hopeless(own, 12, [rival]) is not None) == is_hopeless
