"""What a device keeps, and what it makes again, so that a plan fits."""
