# Every detector on MNIST, with settings reduced to suit 2 CPU cores.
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
images: 400
detector_images: 600
model: {dropout: 0.5}
training: {epochs: 3}
protocol: {training_images: 5000, adaptive_images: 32, adaptive_steps: 50}
leaderboard:
  options:
    mutation: {mutants: 50}
    magnet: {steps: 1000, batch_size: 32}
    defense_gan:
      {steps: 2500, batch_size: 32, learning_rate: 0.004, critic_steps: 3, width: 4, latent: 16,
       restarts: 2, latent_steps: 20, protocol: {adaptive_images: 16}}
    ganomaly: {steps: 600, batch_size: 32, learning_rate: 0.002, width: 8}
    taboo_trap: {steps: 600, batch_size: 32, learning_rate: 0.001}
    logit_reconstruction: {steps: 1000, batch_size: 32, learning_rate: 0.003}
    gaussian_process: {points: 300}
    extra_class: {steps: 300, batch_size: 32, learning_rate: 0.02, protocol: {cross: false}}
    binary_classifier: {steps: 200, batch_size: 16, widths: [8, 16]}
    gat: {steps: 200, batch_size: 16, learning_rate: 0.003, attack_steps: 5, widths: [8, 16], hidden: 64}
    subnetwork: {steps: 300, batch_size: 16, learning_rate: 0.003, width: 8, attack_steps: 5}
    feature_distance: {steps: 300, hidden: 32}
  # From the authors' papers and code, for their own networks. Their iterative attack is under PGD.
  published:
    pca: {auroc: {FGSM: 100, PGD: 100}}
    mutation: {auroc: {FGSM: 96.5, DeepFool: 98.6, C&W: 95.8, JSMA: 99.4}}
    logit_reconstruction: {auroc: {PGD: 96.2}}
    gaussian_process: {accuracy: {FGSM: 92.86, PGD: 69.3, DeepFool: 99.64, C&W: 99.67, JSMA: 97.94}}
    binary_classifier: {accuracy: {PGD: 100}}
