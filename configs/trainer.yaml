# Says only where things live, and leaves the optimizer, schedule, clipping and precision to a
# Hugging Face Trainer's arguments.
zero:
  stage: 3

offload:
  optimizer: nvme
  parameters: nvme
  paths: [.]  # The working directory. List one existing directory for each drive.
  host_memory: 2GiB  # For each rank. What fits stays in RAM.
