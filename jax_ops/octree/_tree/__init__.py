"""The octree itself: its arrays, its capacity and its tables of neighbours."""
