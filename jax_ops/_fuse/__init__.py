"""The pass that finds layers in a traced function, and puts the kernels in their place."""
