"""`sqlite://`: the embedded queue, shared safely by the processes of one machine."""
