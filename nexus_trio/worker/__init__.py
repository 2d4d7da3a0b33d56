"""`Worker`: turns handlers into actors, routes, receivers and a watchdog."""
