# robustlit train cifar10_dual data.download=true
# The dual convex relaxation with the small network on CIFAR-10 at radius 2/255, for a GPU
data:
  name: cifar10
  batch_size: 50
  validation: 0.05
  augment:
    - {name: HorizontalFlip, p: 0.5}
    - {name: Pad, padding: 2}
    - {name: RandomCrop, height: 32, width: 32}
model: {name: small_cnn}
method: {name: dual, warmup: 0.02, ramp: 0.33}
threat: {norm: linf, eps: 2/255}
optimizer: {lr: 0.001}
trainer: {max_epochs: 60}
bounds: {engine: native}
