# Does history help once training is longer? For `digits`, whose own regression takes 350 steps.
set:
  model: regression
  distill.steps: 1400
  distill.decay_steps: 1400
  distill.validate_every: 350
rows:
  no history: {student.own_history: false, student.patch_history: false, student.history_bias: null}
  history: {student.history_bias: null}
  history bias: {student.history_bias: -4}
