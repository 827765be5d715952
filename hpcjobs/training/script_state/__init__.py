"""Save, restore and compare the state that a script keeps in its own objects."""
