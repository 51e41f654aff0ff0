# The cifar10 teacher in 2 calls. Regression leaves a grain, which fine-tuning on the teacher's own samples lessens.
preset: cifar10
student:
  schedule: [2]
generate:
  count: 192
distill:
  steps: 150
  batch_size: 4
  lr: 2e-5
  decay_steps: 150
  checkpoint_every: 75
  validate_every: 150
adversarial:
  loss: perceptual
  steps: 120
  batch_size: 6
  warmup_steps: 5
  decay_steps: 120
  validate_every: 60
  validation_samples: 128
  log_every: 10
evaluate:
  samples: 128
  models: [teacher, dpm-solver++, regression, adversarial]
