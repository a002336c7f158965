from drynpu.cli import main

main(prog_name="drynpu")
