"""What the cluster's objects say of themselves."""
