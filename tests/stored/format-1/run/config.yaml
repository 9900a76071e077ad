name: stored
model: /project/model
seed: 42
data:
  train:
  - path: /project/rows.jsonl
    subset: null
    split: null
    revision: null
  eval: []
  holdout: 0.0
  system: null
  chat_template: true
  max_prompt_tokens: 64
  overlong: drop
  shuffle: true
rewards:
- use: /project/reward.py:first_id
  weight: 1.0
  format: text
rollout:
  engine: auto
  group_size: 4
  max_new_tokens: 6
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  max_batch: 128
train:
  steps: 1
  epochs: 1.0
  prompts_per_step: 2
  learning_rate: 0.001
  schedule: constant
  warmup_steps: 0
  warmup_ratio: 0.0
  weight_decay: 0.0
  adam_betas:
  - 0.9
  - 0.999
  max_grad_norm: 1.0
  loss: dapo
  bnpo_block: null
  scale_rewards: group
  mask_truncated: false
  updates_per_batch: 1
  epsilon: 0.2
  epsilon_high: null
  beta: 0.0
  kl_bias_correction: true
  dtype: auto
  attention: auto
  micro_batch_tokens: 4096
  gradient_checkpointing: null
  lora: null
  save_every: 50
  keep_checkpoints: 5
parallel:
  nodes: 1
  processes: 1
  sequence: 1
  sharding: none
  offload: false
  deepspeed: null
evaluation:
  max_rows: null
gate:
  min_rows: 30
  confidence: 0.99
  margin: 0.0
guard:
  stall_seconds: 600.0
  retries: 1
  max_hours: null
  grace_seconds: 25.0
  device_wait_seconds: 3600.0
  allow_reward_edits: false
