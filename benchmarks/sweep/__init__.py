"""Every learner through every interface, on several shapes of data, beside its fastest peer."""
