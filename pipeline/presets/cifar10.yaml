# A public unconditional UNet, whose own network becomes a student of 4 calls. Sized for a CPU.
# There is no real data, so it ends at regression and is scored against the teacher, in DINOv2's features.
teacher:
  source: google/ddpm-cifar10-32
generate:
  count: 64
  steps: 20
  shard_size: 16
  batch_size: 16
distill:
  steps: 100
  batch_size: 2
  decay_steps: 100
  checkpoint_every: 50
  validate_every: 100
  log_every: 10
  held_out: 8
evaluate:
  samples: 256
  batch_size: 16
