# robustlit train quickstart
# CROWN-IBP on the embedded digits, evaluated clean, corrupted and in one scenario
data: {name: digits, batch_size: 64}
model: {name: small_cnn}
method: {name: crown_ibp}
threat: {norm: linf, eps: 0.1}
corruptions: {source: generated, baseline: standard}
scenario: digits
