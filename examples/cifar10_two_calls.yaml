# The cifar10 teacher in 2 calls, in floats. The fitted steps leave a grain, so the network is tuned too.
preset: cifar10
student:
  schedule: [2]
  precision: null
generate:
  count: 896
distill:
  steps: 1500
  batch_size: 4
  lr: 3e-5
  decay_steps: 1500
  checkpoint_every: 500
  validate_every: 500
adversarial:
  steps: 0
evaluate:
  models: [teacher, dpm-solver++, fitted, regression]
