"""Between messages and pipelines, with no broker: routing, joining late labels, a model per key, bundles.

A router turns source records into parcels. If labels come late, a joiner then matches them to
their rows. A server runs the model. Between workers, each hand-over goes through a topic.
"""
