# Distillation stops PGD on plain cross-entropy, but not the verdict.
defaults:
  - config
  - override data: npz
  - override defense: distillation
  - override compare: none
  - override detector: none
  - _self_

assets: ${oc.env:ADVJAX_ASSETS,../shared}
data:
  path: ${assets}/data/mnist_test.npz
  train_path: ${assets}/data/mnist_train.npz
images: 1000
attack: {eps: 0.3, loss: plain_ce}
