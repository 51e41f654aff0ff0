# Fashion-MNIST, from Debian's dataset-fashion-mnist. For another copy, set data.source and evaluate.reference.
data:
  source: fashion-mnist
  size: 32
  channels: 1
  pad: true
teacher:
  size: {width: 64, depth: 3, heads: 2}
  token: 4
  steps: 3000
  batch_size: 32
  lr: 4e-3
  muon_lr: 6e-3
  decay_steps: 3000
  checkpoint_every: 500
  validate_every: 1000
student:
  history_bias: -4
generate:
  count: 7000  # with 2,000 the student overfits
  calls: 10
  guidance: 1.5
  schedules: [[5, 4, 3, 2]]
  shard_size: 250
  batch_size: 250
distill:
  steps: 2000
  batch_size: 16
  lr: 1.5e-3
  muon_lr: 3e-3
  warmup_steps: 30
  decay_steps: 2000
  held_out: 128
  checkpoint_every: 250
  validate_every: 500
  log_every: 10
adversarial:
  loss: perceptual
  steps: 1200
  batch_size: 32
  lr: 2e-4
  muon_lr: 4e-3
  warmup_steps: 10
  decay_steps: 1200
  checkpoint_every: 50
  validate_every: 600
  validation_samples: 1024
  log_every: 10
  resnet_stages: 3
  classifier_steps: 4000
  precision_weight: 0.2
  # For hinge and frechet:
  norm_group: 8
  start_step: 20
evaluate:
  samples: 10_000
  reference: fashion-mnist:test
  batch_size: 250
