"""From a broker's bytes to an actor's mailbox, and the outcome back again."""
