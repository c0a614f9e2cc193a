compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
deepspeed_config: {zero_stage: 2, offload_optimizer_device: cpu, gradient_clipping: 1.0}
