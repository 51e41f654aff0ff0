# A public unconditional UNet as the teacher, sized for an hour on a CPU. With a GPU, raise the counts a hundredfold.
# There is no real data, so it ends at regression and is scored against the teacher, in DINOv2's features.
teacher:
  source: google/ddpm-cifar10-32
student:
  size: {width: 128, depth: 4, heads: 2}
  token: 4
generate:
  count: 1632
  steps: 20
  schedules: [[5, 4, 3, 2]]
  shard_size: 48
  batch_size: 16
distill:
  steps: 2000
  batch_size: 16
  lr: 2e-3
  decay_steps: 2000
  checkpoint_every: 100
  validate_every: 500
  held_out: 96
evaluate:
  samples: 300
  batch_size: 16
