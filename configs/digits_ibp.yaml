# robustlit train digits_ibp
# IBP with a short warm-up on the embedded digits
data: {name: digits, batch_size: 32}
model: {name: small_cnn}
method: {name: ibp}
threat: {norm: linf, eps: 0.1}
trainer: {max_epochs: 10}
bounds: {engine: native}
