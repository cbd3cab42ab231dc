# The detectors that need dropout, which ResNet-20 lacks, on a small CNN.
defaults:
  - config
  - override data: npz
  - override model: lenet
  - _self_

assets: ${oc.env:ADVJAX_ASSETS,../shared}
data:
  path: ${assets}/data/cifar10_test.npz
  train_path: ${assets}/data/cifar10_train.npz
task: leaderboard
images: 300
model: {dropout: 0.5}
training: {epochs: 6, mean: 0.5, std: 0.25}
protocol: {adaptive_steps: 50}
leaderboard:
  detectors: [softmax, kernel_density, bayesian_uncertainty, kd_bu]
