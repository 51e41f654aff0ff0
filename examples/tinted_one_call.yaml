# The pipeline that tinted_fashion.py trains, in one pass of its network where it takes 100. It needs no real images.
teacher:
  source: teachers/tinted/pipeline
student:
  schedule: [1]
generate:
  prompts: teachers/tinted/prompts.txt
  count: 4096
  guidance: 3
  shard_size: 128
  batch_size: 128
distill:
  steps: 1000
  batch_size: 32
  lr: 3e-4
  muon_lr: 6e-4
  decay_steps: 1000
  held_out: 64
adversarial:
  loss: dmd
  steps: 430
  batch_size: 24
  lr: 2e-5
  warmup_steps: 10
  decay_steps: 430
evaluate:
  prompts: teachers/tinted/unseen.txt
  reference: teachers/tinted/unseen
  features: classifier
  models: [teacher, regression, adversarial]
  samples: 1440
  batch_size: 120
  save_samples: true
