"""The nearest legal values, for error messages."""

import math


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def nearest_divisors(key: str, value: int, of: int) -> str:
    """`key=a or b`, for the divisors of `of` on either side of `value`."""
    legal = divisors(of)
    return _offer(key, [d for d in legal if d < value][-1:] + [d for d in legal if d > value][:1])


def nearest_multiples(key: str, value: int, of: int) -> str:
    """`key=a or b`, for the multiples of `of` on either side of `value`."""
    below = value // of * of
    return _offer(key, [multiple for multiple in (below, below + of) if multiple])


def _offer(key: str, options: list[int]) -> str:
    return f"{key}={' or '.join(map(str, options))}"
