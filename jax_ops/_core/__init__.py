"""What every op stands on: argument checks, the call layer, and ways round JAX and XLA."""
