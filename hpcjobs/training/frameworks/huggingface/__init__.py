"""The adapter for Hugging Face's Trainer and its subclasses. It is imported only once the script imports that."""
