# Table 2: a Base student of the whole-image teacher DiT-XL/2, at 25 steps.
preset: imagenet-b
teacher:
  source: facebook/DiT-XL-2-256
student:
  size: B
  token: 2  # 16×16 tokens, as in DiT
generate:
  steps: 25
  guidance: 1.5
