# A fashion student with one step for each patch.
preset: fashion
student:
  schedule: [1, 1, 1, 1]
adversarial:
  steps: 800
  decay_steps: 800
  validate_every: 400
  precision_weight: 0.07  # four steps vary less as it is
