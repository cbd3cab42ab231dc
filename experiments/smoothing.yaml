# Training with Gaussian noise, certified by randomised smoothing.
defaults:
  - config
  - override data: npz
  - override defense: noise
  - override certificate: smoothing
  - _self_

assets: ${oc.env:ADVJAX_ASSETS,../shared}
data:
  path: ${assets}/data/mnist_test.npz
  train_path: ${assets}/data/mnist_train.npz
task: evaluate
images: 200
model: {dropout: 0.0}
defense: {scale: 0.5}
certificate: {samples: 10000}
training: {epochs: 5}
verdict: {eps: [0.5, 1.0, 1.5]}
