# scikit-learn's 1,797 handwritten digits: every stage in minutes on a laptop, with no download.
data:
  source: digits
  size: 8
  channels: 1
teacher:
  size: {width: 64, depth: 4, heads: 2}
  token: 2
  steps: 1500
  batch_size: 64
  lr: 3e-3
  decay_steps: 1500
  checkpoint_every: 250
  validate_every: 250
  log_every: 25
generate:
  count: 2000
  guidance: 1.3
  schedules: [[5, 4, 3, 2]]
  shard_size: 500
  batch_size: 500
distill:
  steps: 600
  batch_size: 32
  lr: 1e-3
  warmup_steps: 30
  decay_steps: 600
  checkpoint_every: 100
  validate_every: 100
  log_every: 10
adversarial:
  loss: frechet
  steps: 200
  batch_size: 32
  norm_group: 8
  weight: 10  # for `hinge`, use 1
  lr: 1e-4
  warmup_steps: 0
  start_step: 25
  checkpoint_every: 50
  validate_every: 50
  log_every: 10
evaluate:
  samples: 3000
  batch_size: 500
