# A public unconditional UNet as the teacher. Without real data it ends at regression, scored against the teacher.
teacher:
  source: google/ddpm-cifar10-32
student:
  size: {width: 256, depth: 8, heads: 4}
  token: 4
generate:
  count: 40_000
  schedules: [[5, 4, 3, 2]]
  shard_size: 2000
  batch_size: 1000
distill:
  steps: 6000
  batch_size: 128
  lr: 1e-3
  warmup_steps: 200
  decay_steps: 6000
  checkpoint_every: 1000
  validate_every: 1000
evaluate:
  samples: 2000
  batch_size: 1000
