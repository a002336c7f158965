"""A card's own answers: making the file, reading it, and laying it over the profile. Nothing here imports torch."""
