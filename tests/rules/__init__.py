"""The rules that every function keeps, whatever it computes."""
