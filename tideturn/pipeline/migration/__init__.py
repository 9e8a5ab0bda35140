"""Bringing stored state from format 1 to the present one. The running code knows only the present one.

A pipeline's own state is migrated when it is opened, and an entry of its store when it is first read.
"""
