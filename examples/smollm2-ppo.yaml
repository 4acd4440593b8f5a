# Runs on a laptop, from the repository's root, after smollm2-reward.yaml.
# To chain, add model=runs/smollm2-sft to both.
method: ppo
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/smollm2-ppo
lora: {rank: 16}
data:
  train: examples/data/sums-train.jsonl
  eval: examples/data/sums-eval.jsonl
train: {steps: 8, batch_size: 16, lr: 1.0e-4}
rollout: {max_new_tokens: 24}
rewards:
  - {model: runs/smollm2-reward}
ppo: {kl: 0.05, unfinished_penalty: 1.0}
