attack:
  custom: []
  draws: 8
  eps: null
  queries: null
  restarts: 1
  save: false
  steps: null
  suite: pgd
bounds: {compile: false, engine: auto}
certify:
  alpha: 0.001
  method: auto
  n: 100000
  precision: float32
  radii: []
  sigma: null
  stop_early: true
checkpoints: {count: 1, sample: null}
claims: []
corruptions: {baseline: null, cache_mb: 1024, elastic: published, family: 
    imagenet_c, measure: true, sample: 100, source: none}
data:
  augment: []
  batch_size: 32
  block: null
  download: false
  held_out: null
  holdout: 0.2
  limit: 50
  mask: auto
  match: name
  name: digits
  path: null
  root: ~/.cache/robustlit
  size: null
  split_seed: 0
  validation: 0.1
  workers: 0
evaluation: {batch_size: null, trials: 10000}
method: {name: standard}
model: {classes: null, factory: net.py:make, interpolation: null, key: null, 
    mean: null, name: null, resize: null, shape: null, std: null, trust: false}
optimizer: {clip: null, kind: null, lr: 0.1, schedule: null, weight_decay: null}
out: run
overwrite: true
perturbations: {source: none}
scenario: []
seed: 0
shifts: {}
threat: null
trainer: {accelerator: auto, accumulate_grad_batches: null, benchmark: null, 
    check_val_every_n_epoch: null, detect_anomaly: null, deterministic: null, 
    devices: null, enable_model_summary: false, enable_progress_bar: null, 
    fast_dev_run: null, gradient_clip_algorithm: null, gradient_clip_val: null, 
    limit_train_batches: null, limit_val_batches: null, log_every_n_steps: null, 
    max_epochs: 2, max_steps: null, max_time: null, min_epochs: null, min_steps: 
    null, num_nodes: null, num_sanity_val_steps: 0, precision: null, profiler: 
    null, strategy: auto, sync_batchnorm: null, val_check_interval: null}
wandb:
  checkpoints: false
  entity: null
  group: null
  id: null
  images: false
  mode: null
  name: null
  project: null
  tags: []
  timeout: 20.0
  upload_timeout: 120.0
