# A small GAN on the UCI handwritten digits. Needs the extra `examples`.
custom_imports: [../examples/digits.py, ../examples/gan.py]
trainer: GANTrainer
model: {type: DigitsGAN}
dataset:
  train: {type: Digits, split: train}
train:
  work_dir: runs/gan
  resume: true
  max_epochs: 300
  dataloader: {batch_size_per_gpu: 64, drop_last: true}
  optimizers:   # Each trains the submodule that has its name.
    generator:
      optimizer: {type: Adam, lr: 1e-3, betas: [0.5, 0.999]}
      lr_scheduler: {type: CosineAnnealingLR, T_max: 300, options: {lr_strategy: by_epoch}}
    discriminator:
      optimizer: {type: Adam, lr: 2e-3, betas: [0.5, 0.999]}
      lr_scheduler: {type: LinearLR, start_factor: 1.0, end_factor: 0.1, total_iters: 300, options: {lr_strategy: by_epoch}}
  checkpoint:
    period: {interval: 20, max_checkpoint_num: 2}
  logging: {interval: 440}
