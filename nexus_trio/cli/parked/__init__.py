"""`failed`: showing, requeueing and deleting parked messages."""
