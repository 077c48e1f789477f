# Train with: engine train config.yaml
# Stop it at any moment and run the same command again: it goes on where it was.
custom_imports: [model.py, dataset.py, hook.py]
model: {type: SpiralNet, width: 64}
loss: {type: CrossEntropyLoss}
dataset:
  train: {type: Spirals, size: 1600, seed: 0, jitter: 0.02}
  val: {type: Spirals, size: 400, seed: 1}
seed: 42
train:
  work_dir: runs/first
  resume: true
  max_epochs: 10
  dataloader: {batch_size_per_gpu: 32}
  optimizer: {type: AdamW, lr: 1e-2}
  lr_scheduler: {type: CosineAnnealingLR, T_max: 10}
  checkpoint:
    period: {interval: 1, max_checkpoint_num: 3}
    best: {metric_key: accuracy}
  logging: {interval: 25}
  hooks:
    - {type: MilestoneHook, goal: 0.9}
evaluation:
  dataloader: {batch_size_per_gpu: 200}
  metrics: [accuracy]
