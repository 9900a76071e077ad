"""Measurements of speed and memory. Each prints ratios taken in one run; run them on an idle machine."""
