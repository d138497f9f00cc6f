"""One main loop for each kind of problem and machine, with the plans that run it."""
