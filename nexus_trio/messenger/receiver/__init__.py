"""`ReceiverActor`, one file for each stage that a message passes:

intake -> dispatcher -> lanes -> group -> outlets -> (the actor) -> dispatcher -> settler
"""
