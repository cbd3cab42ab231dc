# Every detector on CIFAR-10 with its paper's budget, for a GPU. It has not been run.
defaults:
  - leaderboard_cifar10
  - _self_

images: 4000
detector_images: 3000
protocol: {training_images: 50000, adaptive_images: 1000, adaptive_steps: 1000}
leaderboard:
  attacks:
    PGD: {steps: 100}
    PGD/2: {steps: 100}
    C&W: {steps: 1000, search_steps: 9, initial_const: 0.001}
  options:
    pca: {tail: 0.186}
    mutation: {mutants: 500}
    magnet: {steps: 68000, batch_size: 256, learning_rate: 0.001}  # 350 epochs.
    defense_gan:
      {steps: 1000000, batch_size: 50, learning_rate: 0.0002, critic_steps: 5, width: 64, latent: 128,
       restarts: 10, latent_steps: 200}
    ganomaly: {steps: 11700, batch_size: 64, learning_rate: 0.0002, width: 64}  # 15 epochs.
    taboo_trap: {steps: 10000, batch_size: 64, protocol: {limited: true}}
    logit_reconstruction: {steps: 7800, batch_size: 128, retrain: true}
    lid: {layers: 100}
    nnif: {stored: 49000, layers: 100}
    gaussian_process: {points: 600}
    extra_class: {steps: 10000, batch_size: 64, protocol: {cross: true, limited: true}}
    binary_classifier: {steps: 3100, batch_size: 32, learning_rate: 0.001, widths: [32, 64]}
    gat: {steps: 20000, batch_size: 150, learning_rate: 0.0005, attack_steps: 40, widths: [64, 128, 256], hidden: 512}
    subnetwork: {steps: 15600, batch_size: 32, learning_rate: 0.0001, width: 96, attack_steps: 10}
    feature_distance: {steps: 5000, batch_size: 128, learning_rate: 0.0003, hidden: 100}
    mahalanobis: {nudges: [0, 0.0005, 0.001, 0.0014, 0.002, 0.005, 0.01]}
