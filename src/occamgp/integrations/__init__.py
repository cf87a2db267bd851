"""Adapters to other libraries, each of which needs its own extra installed."""
