"""Opens what earlier releases stored: checkpoints, pickles and exported programs."""
