# robustlit train digits_sabr
# SABR, IBP on a small box around an attack, on the embedded digits
data: {name: digits, batch_size: 32}
model: {name: small_cnn}
method: {name: sabr}
threat: {norm: linf, eps: 0.1}
trainer: {max_epochs: 10}
bounds: {engine: native}
