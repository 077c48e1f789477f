# Fashion-MNIST, from the Debian package dataset-fashion-mnist. For another place, give each dataset a `folder`.
custom_imports: [../examples/fashion_mnist.py]
model: {type: FashionNet, width: 32}
loss: {type: CrossEntropyLoss, label_smoothing: 0.1}
dataset:
  train: {type: FashionMNIST, split: train, augment: true}
  val: {type: FashionMNIST, split: val}   # Held out of the training set. It picks the checkpoint.
  test: {type: FashionMNIST, split: test}
train:
  work_dir: runs/fashion_mnist
  resume: true
  max_epochs: 12
  dataloader: {batch_size_per_gpu: 128, workers_per_gpu: 2, persistent_workers: true}
  optimizer: {type: AdamW, lr: 5e-3, weight_decay: 0.05}
  lr_scheduler: {type: WarmupStableDecay, warmup: 0.2, shape: linear}
  hooks: [{type: EMAHook, decay: 0.99}]
  checkpoint:
    period: {interval: 1, max_checkpoint_num: 2}
    best: {metric_key: accuracy}
  logging: {interval: 215}
evaluation:
  dataloader: {batch_size_per_gpu: 250}
  metrics: [accuracy]
