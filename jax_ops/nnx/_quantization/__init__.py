"""From a float NNX model to a quantised one, and from that to integers."""
