"""`ReceiverActor`, one file for each stage that a message passes:

intake -> admission -> order -> group -> outlets -> (the actor) -> dispatcher -> settler
"""
