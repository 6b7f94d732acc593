# In this folder, on a CPU or on GPUs:
#
#   go build
#   launcher -np 2 -- ./embedding train.yaml
out: runs/embedding
steps: 600
embedding:              # this section is the program's own
  words: 10_000         # rows of the table; a step touches at most 1,000 of them
  width: 16
data: {batch: 250}      # documents of 4 words
optimizer: {name: adamw, lr: 0.02, weight_decay: 0}
schedule: {warmup: 20, decay: linear, final: 0}
eval: {every: 200}
checkpoint: {every: 200}
