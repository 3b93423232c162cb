"""Sums of absolute differences, for adders and distances."""
