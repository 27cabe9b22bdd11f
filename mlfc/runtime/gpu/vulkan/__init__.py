"""The Vulkan host. `c/mlfc_vulkan.c` makes the same calls."""
