"""A one-shot all-reduce between the GPUs of one host, and the choice between it and NCCL."""
