# Shards everything, and keeps the optimizer state on disk.
# For a model whose optimizer state does not fit in RAM.
precision: auto  # Keeps the model's dtypes.

zero:
  stage: 3

optimizer:
  type: adamw
  lr: 1e-4

schedule:
  type: constant
  warmup_steps: 5

max_grad_norm: 1.0

offload:
  optimizer: nvme
  paths: [.]  # The working directory. List one existing directory for each drive.
  # host_memory: 8GiB  # A cap for each rank. State that fits under it stays in RAM.
