# ampcourse run -C configs/mnist.yml [--amp | --apex]
model_params:
  model: SmallCNN

args:
  seed: 42

distributed_params:
  opt_level: O1

stages:
  data_params:
    dataset: mnist
    batch_size: 64
  criterion_params:
    criterion: CrossEntropyLoss
  optimizer_params:
    optimizer: Adam
    lr: 1e-3

  learn:
    stage_params:
      num_epochs: 2
    scheduler_params:
      scheduler: StepLR
      step_size: 1
      gamma: 0.5
  polish:
    optimizer_params:
      lr: 5e-5
