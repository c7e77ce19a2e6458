"""Checks of the machine before a run, and several processes."""
