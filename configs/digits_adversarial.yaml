# robustlit train digits_adversarial
# PGD training on the embedded digits: survives attack, with few proofs
data: {name: digits, batch_size: 32}
model: {name: small_cnn}
method: {name: adversarial}
threat: {norm: linf, eps: 0.1}
trainer: {max_epochs: 10}
