# In this folder:
#
#   sudo apt install dataset-fashion-mnist
#   go build
#   launcher -np 2 -- ./classifier train.yaml
#
# "./classifier train.yaml" runs it as one rank, and "mpirun -np 2 ./classifier train.yaml" as two.
out: runs/classifier
steps: 1200             # 2.6 passes over the 60,000 images
classifier:             # this section is the program's own
  folder: /usr/share/datasets/fashion-mnist
  hidden: 128
data: {batch: 128}
optimizer: {name: adamw, lr: 0.004, weight_decay: 0.05}
schedule: {warmup: 50, decay: cosine, final: 0.02}
eval: {every: 300}      # loss and accuracy on the 10,000 test images
checkpoint: {every: 300}
