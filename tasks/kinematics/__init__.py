"""A machine's speed and bearing, and the fault orders that follow from them."""
