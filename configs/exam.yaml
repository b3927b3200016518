# robustlit train exam
# Group-aware adversarial training on the embedded badges, so that no student passes as an instructor
data: {name: badges, batch_size: 64}
model: {name: small_cnn}
method: {name: group_adversarial}
threat: {norm: linf, eps: 0.2}
trainer: {max_epochs: 5}
scenario: [exam, exam_sections]
