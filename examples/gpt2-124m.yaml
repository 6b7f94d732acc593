# GPT-2 124M on files of GPT-2's tokens, as llm.c or nanoGPT write them.
#
#   launcher examples/gpt2-124m.yaml 'data.train=fineweb10B/*_train_*.bin' 'data.val=fineweb10B/*_val_*.bin'
#
# Without the overrides it reads examples/data/*.bin, which you supply, and holds
# out their end.
#
# A step is 32 x 1024 tokens, which one GPU holds at once. For the usual recipe
# of half a million tokens a step, and 10 billion in all, add data.batch=512.
out: runs/gpt2-124m
steps: 19000
model: {layers: 12, width: 768, heads: 12, context: 1024, vocab: 50304}   # 50257, padded to a multiple of 128
data:
  train: data/*.bin
  val_fraction: 0.01
  batch: 32
optimizer: {name: adamw, lr: 6e-4, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1, clip: 1.0}
schedule: {warmup: 700, decay: cosine, final: 0.1}
eval: {every: 1900, windows: 1024}
checkpoint: {every: 30m, keep: 2}
