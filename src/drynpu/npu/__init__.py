"""The vendor's Python surface, thin over `state`. The overlay gives it the vendor's names."""
