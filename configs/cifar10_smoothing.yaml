# robustlit train cifar10_smoothing data.download=true
# Gaussian noise and randomized smoothing with ResNet-110 on CIFAR-10 at L2 radius 0.25, for a GPU
data:
  name: cifar10
  batch_size: 256
  validation: 0.05
  augment:
    - {name: HorizontalFlip, p: 0.5}
    - {name: Pad, padding: 4}
    - {name: RandomCrop, height: 32, width: 32}
model: {name: resnet110}
method: {name: gaussian_noise, sigma: 0.25}
threat: {norm: l2, eps: 0.25}
optimizer: {kind: sgd, lr: 0.1, weight_decay: 0.0001}
trainer: {max_epochs: 90}
