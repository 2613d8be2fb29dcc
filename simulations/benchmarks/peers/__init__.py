"""The reference job as each peer's users would write it. These run in environments of their own."""
