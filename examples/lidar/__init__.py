"""Trains an octree UNet to tell ground from objects in labelled point clouds."""
