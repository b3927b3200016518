# robustlit train mnist_cnn7 data.download=true
# CROWN-IBP with CNN7 on MNIST at radius 0.3, for a GPU
data: {name: mnist, batch_size: 256, validation: 0.05}
model: {name: cnn7}
method: {name: crown_ibp, warmup: 0.015, ramp: 0.285, kappa_start: 0}
threat: {norm: linf, eps: 0.3}
optimizer: {lr: 0.0005, schedule: step}
trainer: {max_epochs: 70}
bounds: {engine: native}
