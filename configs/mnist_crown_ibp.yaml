# robustlit train mnist_crown_ibp data.download=true
# CROWN-IBP with the small network on MNIST at radius 0.3, for a CPU
data: {name: mnist, validation: 0.05}
model: {name: small_cnn_bn}
method: {name: crown_ibp, initialise: true, loss_fusion: true, kappa_start: 0, warmup: 0.01, ramp: 0.25}
threat: {norm: linf, eps: 0.3}
trainer: {max_epochs: 20}
bounds: {engine: native}
