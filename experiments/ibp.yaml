# IBP training on MNIST, with its certificate beside the attacks.
defaults:
  - config
  - override data: npz
  - override defense: ibp_training
  - override certificate: ibp
  - _self_

assets: ${oc.env:ADVJAX_ASSETS,../shared}
data:
  path: ${assets}/data/mnist_test.npz
  train_path: ${assets}/data/mnist_train.npz
task: evaluate
images: 10000
model: {dropout: 0.0}
defense: {eps: 0.11}
training: {epochs: 10, batch_size: 128}
verdict: {eps: [0.025, 0.05, 0.075, 0.1]}
