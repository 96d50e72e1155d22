"""Convolution and max pooling of images."""
