"""Tiny models, throw-away projects, and faults to inject."""
