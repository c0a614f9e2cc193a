# Shards the weights too. A unit's weights are whole only while it runs.
# For a model whose weights do not fit on one device.
zero:
  stage: 3
  # By default a unit is one of the model's repeated blocks. To choose others:
  # units: [LlamaDecoderLayer, "model.vision.*"]

optimizer:
  type: adamw
  lr: 1e-4

max_grad_norm: 1.0
