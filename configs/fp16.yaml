# Trains in fp16, for hardware without bf16. Small gradients underflow in fp16, so the loss is
# scaled up before backward, and a step whose gradients overflow is skipped.
precision: fp16

zero:
  stage: 2

optimizer:
  type: adamw
  lr: 1e-4

max_grad_norm: 1.0

loss_scale:
  type: dynamic
  initial: 65536
  growth_interval: 1000  # The scale doubles after this many clean steps in a row.
  minimum: 1             # It halves on overflow, down to this.
