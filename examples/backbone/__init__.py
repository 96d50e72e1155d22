"""OpenPCDet's `VoxelBackBone8x`, the sparse backbone of SECOND and of most LiDAR detectors."""
