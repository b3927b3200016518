# robustlit train quickstart
# CROWN-IBP on the embedded digits, evaluated clean, corrupted and in one scenario
data: {name: digits, batch_size: 64}
model: {name: small_cnn}
method: {name: crown_ibp, warmup: 0.1, ramp: 0.25}
threat: {norm: linf, eps: 0.1}
optimizer: {lr: 0.004}
trainer: {max_epochs: 20}
corruptions: {source: generated, baseline: standard, sample: 20}
scenario: digits
