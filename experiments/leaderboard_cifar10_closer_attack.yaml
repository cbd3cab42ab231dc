# Detectors on CIFAR-10 against a Carlini–Wagner attack with finer steps, not held to 8 bits.
defaults:
  - leaderboard_cifar10
  - _self_

images: 100
detector_images: 100
protocol: {adaptive_images: 0}
leaderboard:
  detectors: [gaussian_process]
  quantize: false
  attacks:
    {FGSM: null, PGD: null, PGD/2: null, DeepFool: null, JSMA: null,
     C&W: {steps: 200, search_steps: 2, learning_rate: 0.001, initial_const: 0.1}}
