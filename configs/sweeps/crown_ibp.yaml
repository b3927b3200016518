# wandb sweep --project robustlit configs/sweeps/crown_ibp.yaml, then wandb agent SWEEP_ID
name: crown_ibp
method: bayes
run_cap: 30
# Measured on validation images. A test figure here would tune on the test set.
metric: {name: val/score, goal: maximize}
parameters:
  optimizer.lr: {distribution: log_uniform_values, min: 0.0003, max: 0.005}
  method.warmup: {min: 0.02, max: 0.15}
  method.ramp: {min: 0.3, max: 0.7}
  method.eps_factor: {min: 1.0, max: 1.5}
  method.kappa_end: {values: [0.0, 0.25, 0.5]}
command:
  - robustlit
  - train
  - quickstart
  - out=runs/sweep/${oc.env:WANDB_RUN_ID}
  - wandb.project=robustlit
  - corruptions.source=none
  - corruptions.baseline=none
  - ${args_no_hyphens}
