_base_: ../../configs/gpt.yaml
custom_imports: [faults.py]
dataset:
  train:
    sources:
      opticks: {dataset: {type: TornText, torn: 200, text: opticks, split: train, length: 64}}
train:
  stall_minutes: 0.25
  dataloader: {max_bad_samples: 1}
  logging: {interval: 5}
  hooks:
    - {type: RollbackHook, back: 25}
    - {type: Garbage, first: 441, last: 445}
    - type: Mishaps
      plan: {70: kill, 130: stop, 210: damage, 320: flip, 443: kill, 530: kill}
