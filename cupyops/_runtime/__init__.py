"""From a plan to running kernels. Only `compiler` and `program` import CuPy."""
