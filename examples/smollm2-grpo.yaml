# Runs on a laptop, from the repository's root.
# To start from the SFT example's result, add model=runs/smollm2-sft.
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/smollm2-grpo
lora: {rank: 16}
data:
  train: examples/data/sums-train.jsonl
  eval: examples/data/sums-eval.jsonl
train:
  steps: 20
  batch_size: 4
  lr: 2.0e-4
rollout: {samples: 8, max_new_tokens: 24}
rewards:
  - {name: math}
  - {name: examples/rewards.py:brevity, weight: 0.2}
eval: {every: 10}
