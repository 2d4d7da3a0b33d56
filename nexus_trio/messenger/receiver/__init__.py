"""`ReceiverActor`, one file for each stage that a message passes:

intake -> dispatcher -> order -> group -> outlets -> (the actor) -> dispatcher -> settler
"""
