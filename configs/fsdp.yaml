# All of distilgpt2, fine-tuned as a model too large for one device would be. Needs the extra `lora`.
#   engine train configs/fsdp.yaml --nproc 2
custom_imports: [../examples/lora.py]
model:
  type: transformers.AutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: &base distilbert/distilgpt2
  dtype: float32
dataset:
  train: {type: TextFile, split: train, path: &text examples/opticks.txt, base: *base, max_tokens: 64}
  val: {type: TextFile, split: val, path: *text, base: *base, max_tokens: 64}
train:
  work_dir: runs/fsdp
  resume: true
  max_updates: 8
  precision: bf16
  activation_checkpointing: true
  parallel: {type: fsdp, param_dtype: bf16, build: deferred}
  dataloader: {batch_size_per_gpu: 1, global_batch_size: 4, collate_fn: {type: lora.collator, base: *base}}
  optimizer: {type: AdamW, lr: 1e-4, weight_decay: 0, options: {grad_clip: {max_norm: 1.0}}}
  checkpoint:
    period: {interval: 100, save_strategy: by_step, max_checkpoint_num: 1}
  logging: {interval: 2}
evaluation:
  period: {interval: 4}
  metrics: [perplexity]
