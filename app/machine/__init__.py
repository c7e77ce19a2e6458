"""The device, its memory, and several processes."""
