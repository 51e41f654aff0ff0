# The two fine-tuning losses, from one regression student.
rows:
  regression: {model: regression}
  frechet: {adversarial.loss: frechet}
  hinge, weight 1: {adversarial.loss: hinge, adversarial.weight: 1}
  hinge, weight 10: {adversarial.loss: hinge, adversarial.weight: 10}
