"""Hydra's launcher. Hydra finds it through the repository's `hydra_plugins` folder."""
