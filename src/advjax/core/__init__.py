"""The classifier, norms, losses and input checks that everything else builds on."""
