from jaxfit.cli.commands import main

main()
