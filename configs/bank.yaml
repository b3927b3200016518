# robustlit train bank
# Group-aware adversarial training on the embedded badges, against five burglars who need three staff identities
data: {name: badges, batch_size: 64}
model: {name: small_cnn}
method: {name: group_adversarial}
threat: {norm: linf, eps: 0.2}
trainer: {max_epochs: 5}
scenario: [bank, bank_manager]
