# The pipeline that tinted_fashion.py trains, distilled into 4 calls, and evaluated on pairings that it never trains on.
teacher:
  source: teachers/tinted/pipeline
generate:
  prompts: teachers/tinted/prompts.txt
  count: 3072
  guidance: 3
  shard_size: 128
  batch_size: 128
distill:
  steps: 1500
  batch_size: 32
  lr: 2e-4
  decay_steps: 1500
  held_out: 256
evaluate:
  prompts: teachers/tinted/unseen.txt
  reference: teachers/tinted/unseen
  features: classifier
  samples: 720
  batch_size: 120
  save_samples: true
