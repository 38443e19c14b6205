"""For each operator, the kernel calls that compute it: algorithm, packing, blocking and bounds checks."""
