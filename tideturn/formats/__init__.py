"""Reading rows from files, in the formats and containers that tables come in."""
