"""Witnesses and their checks. Nothing here needs a solver or CVXPY."""
