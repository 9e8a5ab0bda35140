"""Turning a batch into rows of numbers: the fields met so far, their categories, and transforms."""
