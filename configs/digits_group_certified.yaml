# robustlit train digits_group_certified
# Certified training against one scenario on the embedded digits
data: {name: digits, batch_size: 32}
model: {name: small_cnn}
method: {name: group_certified}
threat: {norm: linf, eps: 0.1}
trainer: {max_epochs: 10}
bounds: {engine: native}
scenario: digits
