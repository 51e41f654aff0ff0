# The paper's GAN beside the Fréchet loss, from one regression student.
rows:
  teacher: {model: teacher}
  regression: {model: regression}
  hinge: {}
  frechet: {adversarial: {loss: frechet, steps: 110, start_step: 10, validate_every: 55, lr: 1.5e-4}}
