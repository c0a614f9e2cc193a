# Shards the optimizer state and the gradients. Start here if the weights fit on one device.
precision: bf16  # Casts the parameters. `auto` keeps the model's dtypes.

zero:
  stage: 2

optimizer:
  type: adamw
  lr: 1e-4
  betas: [0.9, 0.999]
  eps: 1e-8
  weight_decay: 0.01

schedule:
  type: cosine
  warmup_steps: 100
  total_steps: 10_000  # Set this to the number of updates in your run, warm-up included.
  min_lr_ratio: 0.1    # The decay ends at a tenth of lr.

max_grad_norm: 1.0

reducer:
  bucket_size: 32MiB  # Gradients reduced by one collective.
