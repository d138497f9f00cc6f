from ckiree.tools.cli import main

main()
