"""Escapes CSV cells against formula injection."""


def escape_formula(cell: str) -> str:
    """Prefixes an apostrophe to a text that a spreadsheet would evaluate, such as `=1+1`. Not for numbers."""
    is_formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
