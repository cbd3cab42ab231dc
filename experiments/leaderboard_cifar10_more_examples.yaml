# Supervised detectors on CIFAR-10 with 2,000 examples to learn from, in place of 300.
defaults:
  - leaderboard_cifar10
  - _self_

images: 300
detector_images: 2000
protocol: {adaptive_images: 0, cross: false}
leaderboard:
  detectors: [binary_classifier, lid, mahalanobis]
  attacks: {FGSM: null, PGD/2: null, DeepFool: null, C&W: null, JSMA: null}
  options:
    binary_classifier: {steps: 3000, batch_size: 32, learning_rate: 0.002}
    lid: {layers: 19}
    mahalanobis: {layers: 19}
