# Resizing and padding weakens attacks that are unaware of it, but not the verdict.
defaults:
  - config
  - override data: npz
  - override model: published
  - override defense: resize_and_pad
  - override attack: bim
  - override compare: none
  - override detector: none
  - _self_

assets: ${oc.env:ADVJAX_ASSETS,../shared}
data:
  path: ${assets}/data/cifar10_test.npz
  train_path: ${assets}/data/cifar10_train.npz
images: 100
curve_points: 1
model:
  path: ${assets}/models/cifar10_resnet20.safetensors
defense: {canvas: 36}
attack: {eps: 2/255, steps: 20}
verdict: {eps: 8/255}
