# PGD training on MNIST, and the verdict on it.
defaults:
  - config
  - override data: npz
  - override model: lenet
  - override defense: pgd_training
  - _self_

assets: ${oc.env:ADVJAX_ASSETS,../shared}
data:
  path: ${assets}/data/mnist_test.npz
  train_path: ${assets}/data/mnist_train.npz
task: evaluate
images: 2000
model: {dropout: 0.0}
defense: {eps: 0.3}
training: {epochs: 8, learning_rate: 0.002}
