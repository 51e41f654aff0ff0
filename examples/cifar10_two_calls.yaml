# The cifar10 teacher in 2 calls. That takes more trajectories and more tuning than 4 calls do.
preset: cifar10
student:
  schedule: [2]
generate:
  count: 256
distill:
  steps: 400
  batch_size: 4
  lr: 2e-5
  decay_steps: 400
  checkpoint_every: 200
  validate_every: 200
  held_out: 16
