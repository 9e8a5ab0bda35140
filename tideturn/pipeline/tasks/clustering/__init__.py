"""Clustering as a task: scaling, the offline step, lasting ids, and an answer for each row."""
