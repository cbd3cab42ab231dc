# One process, with all of its devices.
