"""Numbers and missing values as people write them. Topics, files and Python all read text by these rules."""

import re
import unicodedata
from contextlib import suppress

# Spellings that mean "missing" in any field. They are the default of `missing_values`.
MISSING_VALUES = (
    *("", "NA", "N/A", "null", "?", "-", "\\N", "<NA>", "NaT", "(null)", "<null>", "[null]", "(blank)"),
    *("#N/A", "#NA", "#N/A N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"),
    *("#ERROR!", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
# Even when `missing_values` lists these, they can be a class or a category: Namibia, or a negative test.
ALSO_NAMES = ("NA", "-")
# In lower case, what stands for "no number". Where a name is expected, such as "None", it is an ordinary one.
PLACEHOLDERS = frozenset(
    {marker.lower() for marker in MISSING_VALUES}
    | {"none", "nil", "<nil>", "undefined", "missing", "n.a.", "n.a", "n.d.", "n/d", ".", "..", "...", "--", "---"}
    | {"\N{EN DASH}", "\N{EM DASH}", "\N{MINUS SIGN}"}
)

_POINT_CURRENCIES = "$£¥₹₩"  # Amounts in these have a decimal point, unless the digits show otherwise.
_CURRENCY = rf"(?:[A-Z]{{0,2}}\$|[{_POINT_CURRENCIES}€₽₺₪₫₴₦฿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|MXN|SEK|PLN)"
_AMOUNT = re.compile(
    rf"(?P<bracket>\(?)(?P<sign>[+-]?) ?(?P<before>{_CURRENCY})? ?(?P<inner>[(+-]?)"
    rf"(?P<digits>[.,]?\d(?:[\d.,' ]{{0,40}}\d)?)(?P<exponent>[eE][+-]?\d{{1,3}})?"
    rf"(?P<minus>-?) ?(?P<after>{_CURRENCY}|%)?(?P<closing>\)?)",
    re.ASCII,
)
# Digits under each decimal mark. Groups are of three or, in India, of two before the last three.
_DIGITS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' ])\d{3}(?:\2\d{3})*|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.(\d+))?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ])\d{3}(?:\2\d{3})*)(?:,(\d+))?"),
}
_TYPOGRAPHY = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})


def plain_text(text: str) -> str:
    """Without the differences that a person cannot see, such as a no-break space or a decomposed accent."""
    return unicodedata.normalize("NFKC", text).strip()


def spelled_number(text: str, decimal: str | None = None) -> float | None:
    """The number that a `plain_text` spells, or None if it spells none or its decimal mark is in doubt.

    >>> [spelled_number(text) for text in ("$1,234.50", "12.5%", "(3.5)", "1.234,5 €", "1,234")]
    [1234.5, 0.125, -3.5, 1234.5, None]
    """
    if decimal == "," and (number := readings(text).get(",")) is not None:
        return number
    with suppress(ValueError):
        return None if "_" in text else float(text)
    found = readings(text)
    if decimal in found:
        return found[decimal]
    if decimal is None and len(set(found.values())) == 1:
        return next(iter(found.values()))
    is_pointed = "." in found and any(sign in text for sign in _POINT_CURRENCIES) and "R$" not in text
    return found["."] if is_pointed else None


def is_in_doubt(text: str) -> bool:
    """Whether the text is a number that only the decimal mark can settle, such as 1,234."""
    return spelled_number(text) is None and bool(readings(text))


def readings(text: str) -> dict[str, float]:
    """By decimal mark, the amount that the text is if that is its mark."""
    amount = _AMOUNT.fullmatch(text if text.isascii() else text.translate(_TYPOGRAPHY))
    if not amount:
        return {}
    signs = "".join(amount.group("bracket", "sign", "inner", "minus", "closing"))
    if signs not in ("", "+", "-", "()"):
        return {}
    # Moving the point in the text, rather than dividing, makes 12.3% the very same number as 0.123.
    exponent = int((amount["exponent"] or "e0")[1:]) - 2 * (amount["after"] == "%")
    found = {}
    for mark, pattern in _DIGITS.items():
        if digits := pattern.fullmatch(amount["digits"]):
            whole = "".join(filter(str.isdigit, digits[1]))
            found[mark] = float(f"{'-' * (signs in ('-', '()'))}{whole}.{digits[3] or 0}e{exponent}")
    return found
