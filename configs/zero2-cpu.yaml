# Keeps the gradients and the optimizer state in RAM, and updates them on the CPU.
# For a model whose weights fit on one device while its optimizer state does not.
zero:
  stage: 2

optimizer:
  type: adamw
  lr: 1e-4

max_grad_norm: 1.0

offload:
  optimizer: cpu

threads: auto  # This rank's share of the CPUs.
