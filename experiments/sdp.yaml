# One hidden layer, trained through the semidefinite dual and certified by it.
defaults:
  - config
  - override data: npz
  - override model: mlp
  - override defense: sdp_training
  - override certificate: sdp
  - _self_

assets: ${oc.env:ADVJAX_ASSETS,../shared}
data:
  path: ${assets}/data/mnist_test.npz
  train_path: ${assets}/data/mnist_train.npz
task: evaluate
images: 10000
model: {hidden: [500]}
defense: {eps: 0.1}
training: {epochs: 15, batch_size: 256}
verdict: {eps: [0.05, 0.1]}
