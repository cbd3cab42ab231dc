# CROWN on a published model.
defaults:
  - config
  - override data: npz
  - override model: published
  - override certificate: crown
  - _self_

assets: ${oc.env:ADVJAX_ASSETS,../shared}
data:
  path: ${assets}/data/cifar10_test.npz
  train_path: ${assets}/data/cifar10_train.npz
task: evaluate
images: 2000
model:
  path: ${assets}/models/cifar10_resnet2b.safetensors
verdict: {eps: [1/255, 2/255]}
