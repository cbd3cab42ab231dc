# A fifth of the paper's mutants, so that the default study takes under a minute.
defaults:
  - mutation

mutants: 100
