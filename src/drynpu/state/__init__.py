"""What the cards are doing: which is current, and their streams, generators, options and pools."""
