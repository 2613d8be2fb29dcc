"""The paper's method: descriptors, their fusion, the teacher and the gated student."""
