# Long completions on four 80 GB GPUs: each holds a quarter of every sequence and a quarter of the model.
name: gsm8k-7b
model: Qwen/Qwen2.5-7B-Instruct
data:
  train: {path: openai/gsm8k, subset: main}
rewards: [last_number]
rollout: {group_size: 8, max_new_tokens: 8192}
train: {steps: 200, prompts_per_step: 8, learning_rate: 1.0e-6, beta: 0.01, save_every: 20, keep_checkpoints: 2}
parallel: {processes: 4, sequence: 4, sharding: zero3, offload: true}
guard: {max_hours: 8, grace_seconds: 600}
