# robustlit train mnist_dual data.download=true
# The dual convex relaxation with the small network on MNIST at radius 0.1; a short run, for a CPU
data: {name: mnist, batch_size: 16, validation: 0.01}
model: {name: small_cnn}
method: {name: dual, warmup: 0.15, ramp: 0.25}
threat: {norm: linf, eps: 0.1}
trainer: {max_steps: 700}
bounds: {engine: native}
