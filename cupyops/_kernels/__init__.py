"""The planners, which choose kernels and their launches. The folders mirror cuda/."""
