# GPG's published recipe (AMAP-ML/GPG), for 8 GPUs of 80 GB. It has not been run on them.
# Save SimpleRL's MATH problems of levels 3 to 5 as data.train, with the columns prompt and answer.
method: gpg
model: Qwen/Qwen2.5-Math-7B
output: runs/qwen2.5-math-7b-gpg
seed: 42
dtype: bfloat16
data:
  train: data/math-level3to5.jsonl
  eval: {path: HuggingFaceH4/MATH-500}
  chat: false  # the prompts are used as they are
  max_length: 2816  # 768 for the prompt
  overlong: drop
train:
  epochs: 5
  batch_size: 32  # 8 GPUs x 8 completions x 4 accumulated, in groups of 8
  lr: 1.0e-6
  warmup_ratio: 0.03
rollout: {samples: 8, max_new_tokens: 2048, temperature: 1.0}
rewards: [math]
gpg: {min_valid: 0.5}
eval: {every: 100}
