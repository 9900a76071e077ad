# Grade-school maths (GSM8K; Cobbe et al. 2021, MIT licence), for one 80 GB GPU. Run `grpo plan` on it first.
name: gsm8k
model: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main, split: test}
  system: Solve the problem step by step, and end with the number that answers it.
  max_prompt_tokens: 384
rewards: [last_number]
rollout: {group_size: 8, max_new_tokens: 512}
train: {epochs: 1, prompts_per_step: 16, learning_rate: 1.0e-6, warmup_steps: 10, micro_batch_tokens: 16384}
