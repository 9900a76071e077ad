# The demo. It runs on two CPU cores, and on a GPU if there is one.
name: sums
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sums.csv
  holdout: 0.1
rewards: [last_number]
rollout: {group_size: 8, max_new_tokens: 16}
train: {steps: 10, prompts_per_step: 4, learning_rate: 1.0e-5}
