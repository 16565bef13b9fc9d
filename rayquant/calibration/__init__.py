"""Calibration data, from sources to rows of token ids.

sources -> files (local or on the hub) -> records -> documents -> token ids -> rows, each step as lazy as the next asks.
"""
