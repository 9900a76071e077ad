"""All that is decided, checked and pinned before any weights load."""
