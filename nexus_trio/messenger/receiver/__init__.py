"""`ReceiverActor`. Start at `actor.py` for its tasks, or at `scheduler.py` for a message's life."""
