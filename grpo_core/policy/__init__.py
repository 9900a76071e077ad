"""The model being trained: packing, attention, token log-probabilities, sharding and LoRA."""
