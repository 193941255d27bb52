from prefsmith.cli import main

main()
