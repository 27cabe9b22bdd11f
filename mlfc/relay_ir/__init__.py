"""The graph IR: tensors, the stages that define them, and the passes that group them in kernels."""
