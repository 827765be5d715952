"""Where runs stand: their events, checked against the scheduler."""
