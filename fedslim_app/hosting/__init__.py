"""Stages Flower apps and supervises their processes, for labs and for simulations."""
