# robustlit train cifar10_crown_ibp data.download=true
# CROWN-IBP with CNN7 on CIFAR-10 at radius 2/255, for a GPU
data:
  name: cifar10
  batch_size: 128
  validation: 0.05
  augment:
    - {name: HorizontalFlip, p: 0.5}
    - {name: Pad, padding: 2}
    - {name: RandomCrop, height: 32, width: 32}
model: {name: cnn7}
method: {name: crown_ibp, warmup: 0.01, ramp: 0.5, kappa_start: 0}
threat: {norm: linf, eps: 2/255}
optimizer: {lr: 0.0005, schedule: step}
trainer: {max_epochs: 160}
bounds: {engine: native}
