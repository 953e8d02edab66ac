"""The FSDP2 backend, on transformers' model code: for any causal language model."""
