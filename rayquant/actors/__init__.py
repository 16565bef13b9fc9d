"""The Ray boundary: start-up, the pool, tensor transport, and the tasks that actors run."""
