# Four 80 GB GPUs, each with a quarter of every sequence, of the trainer's state, and of a colocated vLLM.
# The settings are those of an ms-swift 3.6 job, with its defaults spelled out, but for its top-k and top-p.
name: sequence-parallel
model: Qwen/Qwen2.5-7B
data:
  train: {path: openai/gsm8k, subset: main}
  holdout: 0
  system: You are a helpful assistant.
  max_prompt_tokens: 512
rewards: [last_number]
rollout:
  engine: vllm_colocate
  group_size: 8
  max_new_tokens: 512
  temperature: 0.9
  tensor_parallel: 4
  gpu_memory: 0.5
  sleep_level: 1
  offload_model: true
  offload_optimizer: true
train:
  epochs: 1
  prompts_per_step: 4
  loss: bnpo
  bnpo_block: 2
  beta: 0.04
  learning_rate: 1.0e-6
  schedule: cosine
  warmup_ratio: 0.05
  weight_decay: 0.1
  adam_betas: [0.9, 0.95]
  max_grad_norm: 0.2
  save_every: 250
  keep_checkpoints: 20
parallel: {processes: 4, sequence: 4, sharding: zero3, offload: true}
