"""ocnn's blocks and networks, made of the octree layers."""
