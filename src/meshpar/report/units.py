"""Quantities as text."""


def _scaled(amount: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T", "P"):
        if abs(amount) < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:.3g} E{unit}"


def in_bytes(amount: float) -> str:
    return _scaled(amount, "B")


def in_flops(amount: float) -> str:
    return _scaled(amount, "FLOP")
