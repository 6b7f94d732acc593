# A GPT of 0.8 million parameters for about a megabyte of text. A CPU is enough.
#
#   launcher -np 2 examples/small.yaml data.train=tinyshakespeare.txt
#
# Without the override it reads examples/data/input.txt, which you supply.
out: runs/small
steps: 2000
model: {layers: 4, width: 128, heads: 4, context: 64, vocab: 256}
data:
  train: data/input.txt
  val_fraction: 0.1
  batch: 12
optimizer: {name: lamb, lr: 0.01, betas: [0.9, 0.99], eps: 1e-6, weight_decay: 0.1, clip: 1.0}
schedule: {warmup: 100, decay: cosine, final: 0.1}
eval: {every: 200}
checkpoint: {every: 500, keep: 2}
