# robustlit train mnist_dual data.download=true
# The dual convex relaxation with the small network on MNIST at radius 0.1: one epoch, for a CPU
data: {name: mnist, batch_size: 32, validation: 0.01}
model: {name: small_cnn}
method: {name: dual, warmup: 0.05, ramp: 0.3}
threat: {norm: linf, eps: 0.1}
trainer: {max_epochs: 1}
bounds: {engine: native}
