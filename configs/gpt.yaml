# A GPT of 0.8 million parameters, pretrained on a mixture of two texts. It ends with the same bits on 1 to 6 ranks.
custom_imports: [../examples/gpt.py]
model: {type: ByteGPT, layers: 4, width: 128, heads: 4, length: &length 64, dropout: 0.05}
dataset:
  train:
    type: Mixture
    size: 100000
    sources:
      python: {weight: 0.75, dataset: {type: ByteText, text: python, split: train, length: *length}}
      opticks: {weight: 0.25, dataset: {type: ByteText, text: opticks, split: train, length: *length}}
  val:
    python: {type: ByteText, text: python, split: val, length: *length}
    opticks: {type: ByteText, text: opticks, split: val, length: *length}
train:
  work_dir: runs/gpt
  resume: true
  max_updates: 600
  dataloader: {global_batch_size: 24, batch_size_per_gpu: 4}
  optimizer: {type: AdamW, lr: 3e-3, betas: [0.9, 0.95], weight_decay: 0.1, options: {grad_clip: {max_norm: 1.0}}}
  param_groups: [{max_ndim: 1, weight_decay: 0}]
  lr_scheduler: {type: WarmupStableDecay, warmup: 0.05, decay: 0.3}
  checkpoint:
    period: {interval: 50, max_checkpoint_num: 3}
  logging: {interval: 25}
evaluation:
  dataloader: {batch_size_per_gpu: 32}
  period: {interval: 200}
