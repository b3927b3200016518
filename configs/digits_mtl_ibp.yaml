# robustlit train digits_mtl_ibp
# MTL-IBP, a mix of the adversarial and the IBP loss, on the embedded digits
data: {name: digits, batch_size: 32}
model: {name: small_cnn}
method: {name: mtl_ibp}
threat: {norm: linf, eps: 0.1}
trainer: {max_epochs: 10}
bounds: {engine: native}
