# scikit-learn's 1,797 handwritten digits: every stage in minutes on a laptop, with no download.
data:
  source: digits
  size: 8
  channels: 1
teacher:
  size: {width: 64, depth: 3, heads: 2}
  token: 2
  steps: 1100
  batch_size: 64
  lr: 3e-3
  decay_steps: 1100
  checkpoint_every: 275
  validate_every: 275
  log_every: 25
student:
  history_bias: -4
generate:
  count: 1000
  calls: 10
  guidance: 1.3
  schedules: [[5, 4, 3, 2]]
  shard_size: 500
  batch_size: 500
distill:
  steps: 350
  batch_size: 32
  lr: 1e-3
  warmup_steps: 30
  decay_steps: 350
  checkpoint_every: 175
  validate_every: 175
  log_every: 10
adversarial:
  loss: hinge
  steps: 700  # the validation score first gets worse, and gains from about step 400 on
  batch_size: 32
  norm_group: 8
  lr: 1e-4
  warmup_steps: 0
  start_step: 100
  checkpoint_every: 100
  validate_every: 100
  validation_samples: 1024
  log_every: 10
evaluate:
  samples: 1500
  batch_size: 500
