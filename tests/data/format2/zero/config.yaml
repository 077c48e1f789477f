# Written by trainer-engine. Each start rewrites it.
loss: CrossEntropyLoss
train:
  work_dir: format2/zero
  resume: true
  max_iters: 12
  dataloader:
    batch_size_per_gpu: 4
  checkpoint:
    period: false
