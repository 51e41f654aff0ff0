# A fashion student with one step for each patch. Its regression needs more trajectories and more steps.
preset: fashion
student:
  schedule: [1, 1, 1, 1]
generate:
  count: 21_000
distill:
  steps: 5000
  batch_size: 32
  decay_steps: 5000
adversarial:
  steps: 1050
  decay_steps: 1050
  precision_weight: 0.07  # four steps vary less as it is
