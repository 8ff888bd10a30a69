from embedstream.cli.main import main

main()
