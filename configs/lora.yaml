# distilgpt2 with LoRA on a text file. Needs the extra `lora`.
# The text is the end of Isaac Newton's Opticks (public domain). For your own, set `path` in both datasets.
custom_imports: [../examples/lora.py]
model:
  type: LoraLM
  base: &base distilbert/distilgpt2
  lora: {r: 8, lora_alpha: 16, lora_dropout: 0.05, target_modules: [c_attn, c_proj, c_fc], fan_in_fan_out: true}
dataset:
  train: {type: TextFile, split: train, path: &text examples/opticks.txt, base: *base}
  val: {type: TextFile, split: val, path: *text, base: *base}
train:
  work_dir: runs/lora
  resume: true
  max_epochs: 2
  dataloader: {batch_size_per_gpu: 2, collate_fn: {type: lora.collator, base: *base}}
  optimizer: {type: AdamW, lr: 2e-3, weight_decay: 0, options: {cumulative_iters: 2, grad_clip: {max_norm: 1.0}}}
  lr_scheduler: {type: StepLR, step_size: 1, gamma: 0.4}
  checkpoint:
    period: {interval: 20, save_strategy: by_step, max_checkpoint_num: 2, trainable_only: true}
    best: {metric_key: perplexity, trainable_only: true}
  logging: {interval: 10}
evaluation:
  metrics: [perplexity]
