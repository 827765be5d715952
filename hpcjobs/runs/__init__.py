"""The run folder: its layout, its frozen code, its events and the state that they add up to."""
