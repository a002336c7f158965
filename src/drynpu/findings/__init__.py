"""What a run found: recorded by each process, merged and rendered by the launcher. Nothing here imports torch."""
