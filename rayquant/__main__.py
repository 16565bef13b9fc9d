from rayquant.cli import main

main()
