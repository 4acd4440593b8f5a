# After 2-reward.yaml. The policy, reference, critic and reward model share one frozen backbone.
method: ppo
model: runs/chain/sft
output: runs/chain/ppo
lora: {rank: 16}
data:
  train: examples/data/sums-train.jsonl
  eval: examples/data/sums-eval.jsonl
  max_length: 2048
train: {steps: 100, batch_size: 32, lr: 1.0e-5}
rollout: {max_new_tokens: 512}
rewards:
  - {model: runs/chain/reward}
ppo: {kl: 0.05, unfinished_penalty: 1.0}
