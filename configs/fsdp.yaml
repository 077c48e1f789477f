# All of SmolLM2, fine-tuned as a model too large for one device would be. Needs the extra `lora`.
#   python examples/chat_data.py
#   engine train configs/fsdp.yaml --nproc 2
model: {type: CausalLM, name: HuggingFaceTB/SmolLM2-135M-Instruct}
dataset:
  train: {type: Chat, files: data/chats.jsonl, length: 128, pack: true}
  val: {type: Chat, files: data/held_out.jsonl, length: 128, pack: true}
train:
  work_dir: runs/fsdp
  resume: true
  max_updates: 8
  precision: bf16
  activation_checkpointing: true
  parallel: {type: fsdp, param_dtype: bf16, build: deferred}
  dataloader: {batch_size_per_gpu: 1, global_batch_size: 4}
  optimizer: {type: AdamW, lr: 1e-4, weight_decay: 0, options: {grad_clip: {max_norm: 1.0}}}
  checkpoint:
    period: {interval: 100, save_strategy: by_step, max_checkpoint_num: 1}
  logging: {interval: 2}
evaluation:
  period: {interval: 4}
  metrics: [perplexity]
