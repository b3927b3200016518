# robustlit train exam
# Group-aware adversarial training on the embedded badges, so that no student passes as an instructor
data: {name: badges}
model: {name: small_cnn}
method: {name: group_adversarial, steps: 3}
threat: {norm: linf, eps: 0.15}
scenario: exam
trainer: {max_epochs: 4}
