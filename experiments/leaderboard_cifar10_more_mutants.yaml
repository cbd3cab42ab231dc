# Mutation testing on CIFAR-10 with 100 mutants, in place of 24.
defaults:
  - leaderboard_cifar10
  - _self_

protocol: {adaptive_images: 0}
leaderboard:
  detectors: [mutation]
  attacks: {PGD: null, PGD/2: null, DeepFool: null, C&W: null, JSMA: null}
  options:
    mutation: {mutants: 100}
