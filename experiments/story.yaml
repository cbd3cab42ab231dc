# The field's story on the embedded digits: what falls, what only looks strong, and what holds.
defaults:
  - config
  - override detector: binary_classifier
  - _self_

task: story
images: 100
model: {dropout: 0.0}
detector: {steps: 200, batch_size: 16, widths: [8, 16]}
protocol: {adaptive_images: 50, training_images: 0}
