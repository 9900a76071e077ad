# The demo with adapters, and a reward of your own beside the built-in one.
name: sums-lora
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sums.csv
rewards:
  - last_number
  - {use: "rewards.py:brief", weight: 0.2}
rollout: {group_size: 8, max_new_tokens: 16}
train: {steps: 10, learning_rate: 3.0e-4, lora: {rank: 16}}
