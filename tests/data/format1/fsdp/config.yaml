# Written by trainer-engine. Each start rewrites it.
loss: CrossEntropyLoss
train:
  work_dir: data/format1/fsdp
  resume: true
  max_iters: 12
  parallel: fsdp
  dataloader:
    batch_size_per_gpu: 4
  optimizer:
    type: AdamW
    lr: 0.05
  lr_scheduler:
    type: StepLR
    step_size: 4
    options:
      lr_strategy: by_step
      warmup:
        type: LinearWarmup
        warmup_iters: 9
  checkpoint:
    period: false
    best: true
  hooks:
  - type: EMAHook
    decay: 0.5
  - EarlyStopHook
