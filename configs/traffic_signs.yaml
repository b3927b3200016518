# robustlit train traffic_signs data.download=true
# Group-aware adversarial training on GTSRB at radius 8/255, so that no speed limit is read as a stop or a far lower one
data: {name: gtsrb, size: 32, batch_size: 64}
model: {name: small_cnn}
method: {name: group_adversarial}
threat: {norm: linf, eps: 8/255}
trainer: {max_epochs: 10}
scenario: traffic_signs
