# PixelDP, with Gaussian noise after the first layer.
defaults:
  - config
  - override data: npz
  - override defense: pixel_dp
  - override certificate: pixel_dp
  - _self_

assets: ${oc.env:ADVJAX_ASSETS,../shared}
data:
  path: ${assets}/data/mnist_test.npz
  train_path: ${assets}/data/mnist_train.npz
task: evaluate
images: 200
model: {dropout: 0.0}
defense: {eps: 0.3}
training: {epochs: 5}
verdict: {eps: [0.1, 0.2, 0.3]}
