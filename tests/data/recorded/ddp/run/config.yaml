# Written by trainer-engine. Each start rewrites it.
seed: 7
model:
  type: __main__.Halves
train:
  work_dir: ddp/run
  resume: true
  max_epochs: 3
  parallel: ddp
  dataloader:
    batch_size_per_gpu: 2
    workers_per_gpu: 0
  optimizer:
    type: AdamW
    lr: 0.05
    options:
      cumulative_iters: 1
  lr_scheduler:
    type: StepLR
    step_size: 1
    gamma: 0.5
  checkpoint:
    period:
      max_checkpoint_num: 1
  logging:
    interval: 3
  hooks: []
