"""Hung collectives: from Flight Recorder dumps, or a pasted table, to the call at fault."""
