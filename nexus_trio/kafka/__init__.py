"""aiokafka's API, on Trio."""
