"""A model for each value of the `group_by` field.

Groups share the schema's fields, the scores, the change monitor and all scratch space. Each keeps only a record of its
own (`records.py`): its lags and scalings, its own codes for categories and classes, and its learner's state.
"""
