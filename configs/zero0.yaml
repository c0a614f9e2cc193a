# Plain data parallelism: every rank holds the weights, the gradients and the optimizer state.
# It needs the most memory and the least communication.
zero:
  stage: 0

optimizer:
  type: adamw
  lr: 1e-4

max_grad_norm: 1.0
