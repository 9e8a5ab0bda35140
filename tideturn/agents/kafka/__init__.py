"""Clients, topics and transactions."""
