"""Groups a graph's stages into kernels."""
