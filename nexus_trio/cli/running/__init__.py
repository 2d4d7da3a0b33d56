"""One worker process: its signals, its reports, and the deadline outside its loop."""
