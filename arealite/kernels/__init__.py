"""What a CPU does between matrix products, each in one pass over memory. Other devices get the same from torch."""
