# A small convolutional net on the UCI handwritten digits. Needs the extra `examples`.
custom_imports: [../examples/digits.py]
model: {type: DigitsNet, width: 32}
loss: {type: CrossEntropyLoss}
dataset:
  train: {type: Digits, split: train, augment: true}
  val: {type: Digits, split: val}
train:
  work_dir: runs/digits
  resume: true
  max_epochs: 20
  dataloader: {batch_size_per_gpu: 32}
  optimizer: {type: AdamW, lr: 3e-3, weight_decay: 0.01}
  lr_scheduler: {type: CosineAnnealingLR, T_max: 20}
  checkpoint:
    period: {interval: 1, max_checkpoint_num: 3}
    best: {metric_key: accuracy}
  logging: {interval: 45}
evaluation:
  dataloader: {batch_size_per_gpu: 128}
  metrics: [accuracy]
