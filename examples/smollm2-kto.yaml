# Runs on a laptop, from the repository's root. To chain, add model=runs/smollm2-sft.
# Each pair counts as a good and a bad reply.
method: kto
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/smollm2-kto
lora: {rank: 16}
data:
  train: examples/data/pairs-train.jsonl
  eval: examples/data/pairs-eval.jsonl
train: {batch_size: 8, lr: 1.0e-4}
kto: {beta: 0.1}
