# robustlit train digits_standard
# Ordinary training on the embedded digits: accurate, and hardly certified
data: {name: digits, batch_size: 32}
model: {name: small_cnn}
method: {name: standard}
threat: {norm: linf, eps: 0.1}
trainer: {max_epochs: 10}
