# SmolLM2 learns to prefer an answer to an evasion. Needs the extra `lora`, and: python examples/chat_data.py
custom_imports: [../examples/dpo.py]
trainer: {type: DPOTrainer, beta: 0.1}
model: {type: CausalLM, name: &start HuggingFaceTB/SmolLM2-135M-Instruct, lora: {r: 16, lora_alpha: 32}}
frozen_models:
  reference: {type: CausalLM, name: *start}
dataset:
  train: {type: Chat, files: data/pairs.jsonl, length: 256, pairs: true}
train:
  work_dir: runs/dpo
  resume: true
  max_epochs: 1
  dataloader: {batch_size_per_gpu: 2, global_batch_size: 4}
  optimizer: {type: AdamW, lr: 1e-4, weight_decay: 0}
  logging: {interval: 1}
