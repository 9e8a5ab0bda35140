"""The stages of a pipeline, with no broker: records or messages in, messages out.

The worker runs each as a Faust app, with topics between them (`topology.py`). A backtest hands messages straight on.
"""
