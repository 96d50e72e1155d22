"""A four-bit language model, from its published weights to a streamed answer."""
