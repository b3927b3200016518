# robustlit train bank
# Group-aware adversarial training on the embedded badges, against five burglars who need three staff identities
data: {name: badges}
model: {name: small_cnn}
method: {name: group_adversarial, steps: 3}
threat: {norm: linf, eps: 0.15}
scenario: [bank, bank_manager]
trainer: {max_epochs: 4}
