from flows.operations import planning


def test_a_sweep_does_not_vary_what_continuing_leaves_out(registry, monkeypatch):
    monkeypatch.setattr(planning, "plan_in_child", lambda config: registry.project.prepare())  # It spares a process.
    registry.night()
    printed = registry.grpo("sweep", "continue_from=challenger", "--vary", "sft.epochs=[1,2]", "--vary", "seed=[1,2]")
    assert "Varying sft.epochs would change nothing" in printed and "challenger, version 1" in printed
