"""How tensors lie in a round's payload, the arithmetic on its chunks, and the wires."""
