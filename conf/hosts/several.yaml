# @package _global_
# Start the same command on every host. On Slurm and on a TPU pod, JAX finds these three itself.
hosts:
  coordinator: null  # HOST:PORT of the first.
  count: null
  index: null
