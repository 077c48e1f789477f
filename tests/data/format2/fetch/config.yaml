# Written by trainer-engine. Each start rewrites it.
loss: CrossEntropyLoss
train:
  work_dir: format2/fetch
  resume: true
  max_iters: 12
  dataloader:
    batch_size_per_gpu: 8
  checkpoint:
    period: false
