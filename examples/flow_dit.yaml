# The DiT that flow_dit.py trains, distilled into 2 guided calls and then fine-tuned against the real digits.
data:
  source: digits
teacher:
  source: teachers/flow-dit
student:
  schedule: [2]
generate:
  count: 2048
  guidance: 1.3
  shard_size: 512
  batch_size: 512
distill:
  steps: 400
  batch_size: 32
  lr: 4e-4
  decay_steps: 400
  held_out: 256
adversarial:
  steps: 600
  batch_size: 32
  norm_group: 8
  lr: 1e-4
  decay_steps: 600
  start_step: 100
  validation_samples: 1024
evaluate:
  samples: 1500
  batch_size: 500
