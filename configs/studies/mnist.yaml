# robustlit study mnist data.path=mnist.npz shifts.usps.path=usps.npz
# Smoothing, the dual relaxation and CROWN-IBP (also with decoys) on MNIST, generated MNIST-C and USPS, for a CPU
study:
  recipes: [mnist_smoothing, mnist_dual, mnist_crown_ibp, mnist_crown_ibp_decoys]
  attack_factors: [1, 4/3]
data: {limit: 500}
corruptions: {source: generated, family: mnist_c, sample: 40}
attack: {queries: 100}
