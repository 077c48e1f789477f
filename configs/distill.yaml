# The first 10 of SmolLM2's 30 layers learn from all of it. Needs the extra `lora`, and: python examples/chat_data.py
custom_imports: [../examples/distill.py]
trainer: DistillTrainer
model: {type: CausalLM, name: &whole HuggingFaceTB/SmolLM2-135M-Instruct, num_hidden_layers: 10}
frozen_models:
  teacher: {type: CausalLM, name: *whole}
dataset:
  train: {type: Chat, files: data/chats.jsonl, length: 256, pack: true}
train:
  work_dir: runs/distill
  resume: true
  max_epochs: 2
  dataloader: {global_batch_size: 2}
  optimizer: {type: AdamW, lr: 3e-4, weight_decay: 0, options: {grad_clip: {max_norm: 1.0}}}
  checkpoint:
    period: {max_checkpoint_num: 1}
  logging: {interval: 1}
