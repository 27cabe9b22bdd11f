"""Prints kernels as SPIR-V 1.3, the version of Vulkan 1.1."""
