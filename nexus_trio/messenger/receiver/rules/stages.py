"""The stages of a message that a receiver holds.

They are plain numbers because they index a list of counts, and an enum would cost more than most
steps of a message do.
"""

from typing import Final

WAITING: Final = 0  # for its retry, an earlier message of its key, a suspect's turn, or unpacking
COUNTING: Final = 1  # a suspect, until the broker has counted the crash that it may cause
STANDING_BY: Final = 2  # for a receiver of a higher rank, or for its lease to be renewed
READY: Final = 3  # in line for its target
OFFERED: Final = 4  # in a mailbox, or next for a place in one
RUNNING: Final = 5
ACKING: Final = 6  # in these three, the broker has yet to confirm the outcome
PARKING: Final = 7
RETURNING: Final = 8
DONE: Final = 9
