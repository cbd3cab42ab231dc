# A job array with one GPU for each job: advjax -m hydra/launcher=slurm hydra.launcher.partition=NAME
defaults:
  - submitit_slurm

gpus_per_node: 1
cpus_per_task: 4
mem_gb: 32
timeout_min: 240
array_parallelism: 16
max_num_timeout: 3  # A job that is stopped is queued again, and resumes.
