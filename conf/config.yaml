defaults:
  - data: digits
  - model: small_cnn
  - defense: none
  - certificate: none
  - verdict: standard  # With no norm or eps, it takes those of the attack.
  - attack: pgd
  - compare: cw  # A second attack on the same images.
  - detector: quick_mutation
  - hosts: single
  - training
  - protocol
  - override hydra/help: advjax
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none
  - _self_

task: study  # Or evaluate, transfer, leaderboard or story.
seed: 0
images: 200  # Attacked.
detector_images: 300  # For fitting the detector, and as many again for calibrating it.
fpr: 0.05
curve_points: 6
targeted: false  # Also aim each attack at the data's targets.
png: false  # Also save the examples as PNGs that still fool the model.
batch_size: null
cache_dir: ${oc.env:ADVJAX_CACHE,null}

# The radius when attack.eps is not given.
radii:
  grey: {linf: 0.3, l2: 2.0, l1: 10.0, l0: 12}
  colour: {linf: 8/255, l2: 0.5, l1: 12.0, l0: 12}

# For task=transfer: the networks or model files beside `model`, and how an ensemble joins them.
transfer:
  models: [mlp, lenet]
  average: logits

# For task=leaderboard. `options` has settings by detector, such as {magnet: {steps: 500}}.
leaderboard:
  detectors: null  # All of them.
  options: {}
  quantize: true
  attacks:
    FGSM: {attack: fgsm}
    PGD: {attack: pgd, steps: 20, stop_early: false}
    PGD/2: {attack: pgd, steps: 20, stop_early: false, scale: 0.5}
    DeepFool: {attack: deepfool}
    C&W: {attack: cw, steps: 200, search_steps: 3, initial_const: 1.0}
    JSMA: {attack: jsma}
  published: {}

# For task=story. `source` is the network that examples transfer from.
story:
  source: mlp
  queries: 5000  # For each image, with scores or labels alone.
  epochs: {distillation: 20, pgd_training: 20, ibp_training: 40}

hydra:
  callbacks:
    sweep: {_target_: advjax.cli.sweep.Start}
  job:
    name: advjax
  output_subdir: null  # advjax writes .hydra/ itself, together with the results.
  # With microseconds, so that commands started together keep their results apart.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
