"""Prints results as Markdown."""


def duration(seconds: float) -> str:
    """Three significant digits, in the unit that suits."""
    rounded = float(f"{seconds:.3g}")
    unit, size = ("s", 1.0) if rounded >= 1 else ("ms", 1e-3) if rounded >= 1e-3 else ("µs", 1e-6)
    return f"{rounded / size:#.3g}".rstrip(".") + f" {unit}"


def print_table(header: list[str], rows: list[list[str]], text_columns: int = 1) -> None:
    """Aligns the first `text_columns` to the left and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * (w - 1) + ("-" if i < text_columns else ":") for i, w in enumerate(widths)]
    print()
    for row in [header, rule, *rows]:
        cells = [
            cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        ]
        print(f"| {' | '.join(cells)} |")
