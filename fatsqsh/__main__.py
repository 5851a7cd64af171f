from fatsqsh.cli.main import main

main()
