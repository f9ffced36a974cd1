"""Model architectures, the sharded layers that they are made of, and the checkpoints that they load."""
