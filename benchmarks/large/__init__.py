"""Models of real size: the share of time that ranks train, their memory, and their pauses."""
