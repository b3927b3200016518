# robustlit study cifar10 data.download=true shifts.cinic10.download=true
# Smoothing, CROWN-IBP and the dual relaxation on CIFAR-10 and CINIC-10, for a GPU
study:
  recipes: [cifar10_smoothing, cifar10_crown_ibp, cifar10_dual]
  attack_factors: [1, 2]
data: {limit: 1000}
shifts:
  cinic10: {name: cinic10}
