# Keeps weights, gradients and optimizer state on disk, within one budget of RAM.
# For a model that is far larger than memory. `shardline plan` says what it will need.
precision: bf16

zero:
  stage: 3

optimizer:
  type: adamw
  lr: 1e-4

max_grad_norm: 1.0

offload:
  optimizer: nvme
  parameters: nvme
  paths: [.]  # The working directory. List one existing directory for each drive.
  host_memory: 128MiB  # For each rank. What fits stays in RAM, so give it all that you can spare.
