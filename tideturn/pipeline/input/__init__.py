"""Reading messages, dicts and columns into a `Batch`, in which no model has yet given the values a meaning."""
