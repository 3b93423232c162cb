"""Integer arithmetic."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def next_power_of_two(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()
