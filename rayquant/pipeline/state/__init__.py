"""What a job keeps between runs: its identity, its leases and its work directory."""
