"""Processes and machines: launching, guarding and ending the children of a run."""
