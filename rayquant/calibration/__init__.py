"""Calibration data, from files to rows of token ids."""
