"""What each kind of stage does with its records in a worker, as messages to send."""
