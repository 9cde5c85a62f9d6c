"""Adapters to other libraries. Each module imports its own optional dependency."""
