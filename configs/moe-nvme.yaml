# Shares out each layer's experts between pairs of ranks, and keeps the optimizer state on disk.
# For a mixture-of-experts model, on an even number of ranks.
zero:
  stage: 2

experts:
  parallel_size: 2  # It must divide both the number of ranks and the number of experts.

optimizer:
  type: adamw
  lr: 3e-3  # For a small model that starts from scratch.

schedule:
  type: constant
  warmup_steps: 5

max_grad_norm: 1.0

offload:
  optimizer: nvme
  paths: [.]  # The working directory. List one existing directory for each drive.
