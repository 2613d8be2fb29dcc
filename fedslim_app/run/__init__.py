"""A run: launching it on an engine, executing it at the server, and recording its result."""
