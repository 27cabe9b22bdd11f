"""From scheduled kernels to code: the memory plan, the executors and the printers."""
