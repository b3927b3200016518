# robustlit study mnist data.path=mnist.npz shifts.usps.path=usps.npz
# Smoothing, CROWN-IBP (also with decoys) and the dual relaxation on MNIST, generated MNIST-C and USPS, for a CPU
study:
  recipes: [mnist_smoothing, mnist_dual, mnist_crown_ibp, mnist_crown_ibp_decoys]
  attack_factors: [1, 4/3]
data: {limit: 1000}
corruptions: {source: generated, family: mnist_c, sample: 100}
