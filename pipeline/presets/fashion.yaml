# Fashion-MNIST, from Debian's dataset-fashion-mnist. For another copy, set data.source and evaluate.reference.
data:
  source: fashion-mnist
  size: 32
  channels: 1
  pad: true
teacher:
  size: {width: 128, depth: 4, heads: 2}
  token: 4
  steps: 4000
  batch_size: 32
  lr: 2e-3
  decay_steps: 4000
  checkpoint_every: 250
  validate_every: 500
student:
  history_bias: -4
generate:
  count: 4000
  guidance: 1.5
  schedules: [[5, 4, 3, 2]]
  shard_size: 250
  batch_size: 125
distill:
  steps: 1000
  batch_size: 32
  lr: 8e-4
  warmup_steps: 30
  decay_steps: 1000
  checkpoint_every: 100
  validate_every: 200
  log_every: 10
adversarial:
  loss: frechet
  steps: 500
  batch_size: 32
  norm_group: 8
  weight: 30
  population_decay: 0.9  # statistics that lag far behind the student make it overshoot
  lr: 6e-5
  warmup_steps: 0
  decay_steps: 500
  start_step: 20
  checkpoint_every: 50
  validate_every: 250
  validation_samples: 4096
  log_every: 10
evaluate:
  samples: 10_000
  reference: fashion-mnist:test
  batch_size: 125
