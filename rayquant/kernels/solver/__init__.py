"""Rounding with error feedback between columns, on any grid."""
