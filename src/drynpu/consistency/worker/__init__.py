"""What runs in the Python that is being checked. It may have nothing installed but torch."""
