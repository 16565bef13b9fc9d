"""A stand-in accelerator, to run and count the device paths on a machine that has none. No job imports this."""
