"""One module or folder for each broker, and the DSNs that choose among them."""
