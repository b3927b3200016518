# robustlit train digits_consistency
# Consistency training for randomized smoothing on the embedded digits
data: {name: digits, batch_size: 32}
model: {name: small_cnn}
method: {name: consistency}
threat: {norm: l2, eps: 0.5}
trainer: {max_epochs: 10}
certify: {n: 10000}
