"""How a fit is saved and resumed, under any framework. Start with `engine.py`."""
