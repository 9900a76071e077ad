# The demo with a second chance: a wrong sum gets a hint, and the model answers again. It runs on two CPU cores.
name: retry
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: sums.csv, holdout: 0.1}
rewards: []     # The environment scores.
rollout: {environment: "tutor.py:Tutor", max_turns: 2, group_size: 8, max_new_tokens: 16}
train: {steps: 10, prompts_per_step: 4, learning_rate: 1.0e-5}
