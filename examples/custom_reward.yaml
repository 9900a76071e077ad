# A reward of your own beside built-in ones. Try them before training: grpo score examples/custom_reward.yaml FILE
name: sums-brief
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: sums.csv
rewards:
  - last_number
  - {use: "rewards.py:brief", weight: 0.2}
  - {use: regex, name: full_stop, weight: 0.1, options: {pattern: '\.$'}}
rollout: {group_size: 8, max_new_tokens: 16}
train: {steps: 10, learning_rate: 1.0e-5, dynamic_sampling: 1}
