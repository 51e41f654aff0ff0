# The fashion student, fine-tuned by a GAN alone.
preset: fashion
adversarial:
  loss: projected
  steps: 600
  warmup_steps: 30
  decay_steps: 600
  validate_every: 300
  resnet_stages: 2
