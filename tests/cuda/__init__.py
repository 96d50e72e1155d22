"""The CUDA kernels without a card: the emulator, nvcc's output and XLA's GPU compiler."""
