"""Facts about the card and the vendor's package, as data. Nothing here imports torch."""
