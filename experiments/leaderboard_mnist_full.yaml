# Every detector on MNIST with its paper's budget, for a GPU. It has not been run.
defaults:
  - config
  - override data: npz
  - override model: lenet
  - _self_

assets: ${oc.env:ADVJAX_ASSETS,../shared}
data:
  path: ${assets}/data/mnist_test.npz
  train_path: ${assets}/data/mnist_train.npz
task: leaderboard
images: 4000
detector_images: 3000
model: {channels: [32, 64], hidden: 200, dropout: 0.5}
training: {epochs: 20}
protocol: {training_images: 60000, adaptive_images: 1000, adaptive_steps: 1000}
leaderboard:
  attacks:
    PGD: {steps: 100}
    PGD/2: {steps: 100}
    C&W: {steps: 1000, search_steps: 9, initial_const: 0.001}
  options:
    pca: {tail: 0.107}
    mutation: {rate: 0.05}
    magnet: {steps: 23400, batch_size: 256, learning_rate: 0.001}  # 100 epochs.
    defense_gan: {steps: 1000000}  # 200,000 of the generator.
    ganomaly: {steps: 14000}  # 15 epochs.
    taboo_trap: {steps: 10000}
    logit_reconstruction: {steps: 9400, batch_size: 128}  # 20 epochs.
    lid: {layers: 100}
    nnif: {stored: 60000, layers: 100}
    extra_class: {steps: 10000}
    binary_classifier: {steps: 3750}
    gat: {steps: 18000, learning_rate: 0.0005, attack_steps: 100, hidden: 1024}
    subnetwork: {steps: 18000, learning_rate: 0.0001, width: 96}
    feature_distance: {steps: 5000, batch_size: 128, learning_rate: 0.0003}
    mahalanobis: {nudges: [0, 0.0005, 0.001, 0.0014, 0.002, 0.005, 0.01]}
