# robustlit train mnist_smoothing data.download=true
# Gaussian noise and randomized smoothing on MNIST at L2 radius 0.5
data: {name: mnist}
model: {name: small_cnn}
method: {name: gaussian_noise, sigma: 0.5}
threat: {norm: l2, eps: 0.5}
trainer: {max_epochs: 4}
certify: {n: 10000}
