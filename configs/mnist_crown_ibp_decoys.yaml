# robustlit train mnist_crown_ibp_decoys data.download=true
# mnist_crown_ibp with scrambled decoys, so that fewer mistakes under shift are certified
data: {name: mnist, validation: 0.05}
model: {name: small_cnn_bn}
method:
  name: crown_ibp_decoys
  initialise: true
  loss_fusion: true
  kappa_start: 0
  warmup: 0.01
  ramp: 0.25
  weight: 0.6
  decoys: # MNIST-C neither shuffles tiles nor thickens strokes
    - name: OneOf
      p: 1
      transforms:
        - {name: RandomGridShuffle, grid: [2, 2], p: 1}
        - {name: RandomGridShuffle, grid: [4, 4], p: 1}
        - {name: RandomGridShuffle, grid: [7, 7], p: 1}
        - {name: RandomGridShuffle, grid: [14, 14], p: 1}
    - {name: Morphological, operation: dilation, scale: [2, 5], p: 0.3}
threat: {norm: linf, eps: 0.3}
trainer: {max_epochs: 20}
bounds: {engine: native}
