"""The planners of cuda/l1/packed/: adders in 16 bits and fewer."""
