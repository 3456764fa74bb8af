from deepcontrol.cli import main

main()
