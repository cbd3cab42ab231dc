# Every detector on CIFAR-10, with settings reduced to suit 2 CPU cores.
defaults:
  - config
  - override data: npz
  - override model: published
  - _self_

assets: ${oc.env:ADVJAX_ASSETS,../shared}
data:
  path: ${assets}/data/cifar10_test.npz
  train_path: ${assets}/data/cifar10_train.npz
model:
  path: ${assets}/models/cifar10_resnet20.safetensors
task: leaderboard
images: 160
detector_images: 300
protocol: {training_images: 4000, adaptive_images: 16, adaptive_steps: 40}
leaderboard:
  attacks:
    PGD: {steps: 10}
    PGD/2: {steps: 10}
    C&W: {steps: 50, search_steps: 2}
  options:
    mutation: {mutants: 24, rate: 0.005}
    magnet: {steps: 600, batch_size: 32}
    defense_gan:
      {steps: 1200, batch_size: 32, learning_rate: 0.004, critic_steps: 3, width: 4, latent: 16,
       restarts: 2, latent_steps: 10}
    ganomaly: {steps: 400, batch_size: 32, learning_rate: 0.002, width: 8}
    taboo_trap: {steps: 120, batch_size: 32, protocol: {limited: false}}
    logit_reconstruction: {steps: 600, retrain: false}
    gaussian_process: {points: 300}
    extra_class: {steps: 120, batch_size: 32, protocol: {cross: false, limited: false}}
    binary_classifier: {steps: 400, batch_size: 16, learning_rate: 0.003, widths: [16, 16]}
    gat: {steps: 100, batch_size: 16, learning_rate: 0.003, attack_steps: 3, widths: [8, 16], hidden: 64}
    subnetwork: {steps: 150, batch_size: 8, learning_rate: 0.003, width: 16, attack_steps: 3}
    feature_distance: {steps: 300, hidden: 32}
  # From the authors' papers and code, for their own networks. Their iterative attack is under PGD.
  # That of LID is from the paper on the Mahalanobis detector.
  published:
    pca: {auroc: {FGSM: 100, PGD: 92.8}}
    mutation: {auroc: {FGSM: 90.0, DeepFool: 96.9, C&W: 92.6, JSMA: 97.4}}
    lid: {auroc: {FGSM: 99.69, PGD: 96.28, DeepFool: 88.51, C&W: 82.23}}
    mahalanobis: {auroc: {FGSM: 99.94, PGD: 99.57, DeepFool: 91.57, C&W: 95.84}}
    gaussian_process: {accuracy: {FGSM: 76.92, PGD: 50.42, DeepFool: 97.94, C&W: 97.93, JSMA: 94.86}}
    binary_classifier: {accuracy: {PGD: 99.5}}
