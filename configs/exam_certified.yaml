# robustlit train exam_certified
# Certified training on the embedded badges that proves only that no student passes as an instructor
data: {name: badges, batch_size: 64}
model: {name: small_cnn}
method: {name: group_certified}
threat: {norm: linf, eps: 0.1}
trainer: {max_epochs: 8}
bounds: {engine: native}
scenario: [exam, exam_sections]
