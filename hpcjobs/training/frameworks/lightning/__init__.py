"""The Lightning adapter: the only place that knows Lightning's insides.

It serves `lightning` and `pytorch_lightning`, whose classes are distinct, so it imports neither and
is handed the package instead. `fit_adapter.py` is the adapter proper.
"""
