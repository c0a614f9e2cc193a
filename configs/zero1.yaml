# Shards the optimizer state, the largest part of training memory after activations.
# Every rank still holds all weights and gradients.
zero:
  stage: 1

optimizer:
  type: adamw
  lr: 1e-4

max_grad_norm: 1.0
