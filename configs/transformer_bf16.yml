# bf16 weights with fp32 masters, clipping and accumulation.
model_params:
  model: SmallTransformer
  width: 64

distributed_params:
  opt_level: O2
  dtype: bfloat16

stages:
  data_params:
    dataset: mnist
    batch_size: 32
  stage_params:
    num_epochs: 8
    main_metric: accuracy
    accumulation_steps: 2
    max_grad_norm: 1.0
  criterion_params:
    criterion: CrossEntropyLoss
  optimizer_params:
    optimizer: AdamW
    lr: 3e-3
  scheduler_params:
    scheduler: CosineAnnealingLR
    T_max: 8
