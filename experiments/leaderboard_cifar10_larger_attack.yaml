# The Mahalanobis detector on CIFAR-10, against DeepFool as it is and stretched five times.
defaults:
  - leaderboard_cifar10
  - _self_

protocol: {training_images: 2000, adaptive_images: 0}
leaderboard:
  detectors: [mahalanobis]
  attacks:
    {FGSM: null, PGD: null, PGD/2: null, C&W: null, JSMA: null,
     Stretched: {attack: deepfool, overshoot: 4.0}}
  options:
    mahalanobis: {layers: 19}
