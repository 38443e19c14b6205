"""Vector kernels for the CPU, generated through LLVM, and the plans that call them."""
