# A GPT of 11 million parameters for about a megabyte of text, on a GPU.
#
#   launcher examples/medium.yaml data.train=tinyshakespeare.txt
#
# Without the override it reads examples/data/input.txt, which you supply.
out: runs/medium
steps: 1000
model: {layers: 6, width: 384, heads: 6, context: 256, vocab: 256}
data:
  train: data/input.txt
  val_fraction: 0.1
  batch: 64
optimizer: {name: lamb, lr: 0.005, betas: [0.9, 0.99], eps: 1e-6, weight_decay: 0.1, clip: 1.0}
schedule: {warmup: 100, decay: cosine, final: 0.1}
eval: {every: 100}
checkpoint: {every: 500, keep: 2}
