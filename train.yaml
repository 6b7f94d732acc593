# A first job that needs no download: a small GPT learns the source of Go's
# standard library, byte by byte.
#
#   launcher -np 8 train.yaml
#
# docs/config.md describes every key.
out: runs/demo
steps: 400
model: {layers: 4, width: 128, heads: 4, context: 64, vocab: 256}
data:
  train: ${GOROOT}/src
  include: "*.go"
  val_fraction: 0.1
  batch: 16
optimizer: {name: lamb, lr: 0.01}
schedule: {warmup: 50, decay: cosine, final: 0.1}
eval: {every: 100, windows: 128}
checkpoint: {every: 100, keep: 2}
