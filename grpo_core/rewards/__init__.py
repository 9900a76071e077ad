"""Built-in rewards, users' reward functions, and scoring with both."""
