"""The `boost` learner, which is also the second stage of `auto`. docs/learners/boost.md describes the method."""
