# robustlit train digits_smoothadv
# SmoothAdv for randomized smoothing on the embedded digits
data: {name: digits, batch_size: 32}
model: {name: small_cnn}
method: {name: smoothadv}
threat: {norm: l2, eps: 0.5}
trainer: {max_epochs: 10}
certify: {n: 10000}
