# Distils toy_teacher.py, without real data. Run it from the repository's root.
teacher:
  source: examples/toy_teacher.py:build
  options: {size: 8, grain: 0.2}
student:
  size: {width: 32, depth: 2, heads: 2}
  token: 2
generate:
  count: 512
distill:
  steps: 300
  batch_size: 16
  lr: 5e-3
  warmup_steps: 10
  ema: 0.9
evaluate:
  samples: 500
