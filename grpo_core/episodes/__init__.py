"""Conversations of several turns, with tools and an environment. Each becomes one completion with a mask."""
