"""What should be running, and who gets traffic: services, replicas and endpoints."""
