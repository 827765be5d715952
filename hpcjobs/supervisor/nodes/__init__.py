"""Which of an allocation's nodes still answer, and what is done about one that does not."""
