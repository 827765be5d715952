"""The run folder: its layout, its code snapshot, its events and the state that they add up to."""
