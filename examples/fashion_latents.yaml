# Fashion-MNIST in the latents of Stable Diffusion's autoencoder (a 335 MB download), fine-tuned through its decoder.
preset: fashion
data:
  channels: 3
  autoencoder: stabilityai/sd-vae-ft-ema
  limit: 3000
teacher:
  token: 1
  steps: 1500
  decay_steps: 1500
generate:
  count: 2000
distill:
  steps: 600
  decay_steps: 600
adversarial:
  steps: 150
  batch_size: 16
  decay_steps: 150
  validate_every: 150
  validation_samples: 256
evaluate:
  samples: 500
  models: [teacher, regression, adversarial]
  features: classifier
