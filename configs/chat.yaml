# SmolLM2 learns six facts with LoRA. Needs the extra `lora`, and the files of: python examples/chat_data.py
model:
  type: CausalLM
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, lora_alpha: 32}
dataset:
  train: {type: Chat, files: data/chats.jsonl, length: 256, pack: true}
  val: {type: Chat, files: data/held_out.jsonl, length: 256, pack: true}
train:
  work_dir: runs/chat
  resume: true
  max_epochs: 8
  dataloader: {global_batch_size: 2}
  optimizer: {type: AdamW, lr: 1e-3, weight_decay: 0, options: {grad_clip: {max_norm: 1.0}}}
  lr_scheduler: {type: WarmupStableDecay, warmup: 2, decay: 0.5}
  checkpoint:
    period: {max_checkpoint_num: 2}
  logging: {interval: 2}
evaluation:
  metrics: [perplexity, accuracy]
