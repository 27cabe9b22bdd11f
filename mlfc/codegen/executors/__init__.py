"""The forms in which an archive offers a program: AOT, graph and bare kernels."""
