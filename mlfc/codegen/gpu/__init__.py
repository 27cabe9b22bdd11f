"""The back end for GPUs: CUDA and OpenCL kernels, and the host code that launches them."""
