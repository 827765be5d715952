"""The components of a Lightning fit, each with `state_dict` and `load_state_dict`."""
