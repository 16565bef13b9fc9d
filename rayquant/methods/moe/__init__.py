"""Routed experts: which tokens each is calibrated on, their Hessians, and solving a group of them as one batch."""
