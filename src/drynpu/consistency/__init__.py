"""From an API's name to a verdict. Nothing here imports the simulated device, so it works on a real card too."""
