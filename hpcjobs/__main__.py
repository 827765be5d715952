from hpcjobs.cli.main import main

main()
