"""One worker process: its settings, its signals, its reports, and the deadline outside its loop."""
