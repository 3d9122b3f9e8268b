from anyrec.cli.main import main

main()
